"""How well the program agrees with its model, as tables and a figure."""

from dataclasses import dataclass, field

import seaborn
from matplotlib.figure import Figure

from mechicl.studies.program.program import Program
from mechicl.studies.shape import Study
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table


@dataclass(frozen=True)
class BandTerms:
    """``exposure`` is how many training episodes had one of its labels as their answer, on average.

    In ``terms``, match and memory are the typical size of what each adds to one label's score against the other's.
    """

    band: str
    exposure: float
    agreement: Estimate
    outside: Estimate
    predicted_outside: Estimate
    terms: dict[str, float]


@dataclass(frozen=True)
class ProgramCheck(Study):
    """What `check_program` returns. To *agree* is to give the model's label, or to answer from outside where it does.

    Attributes:
        episodes: Episodes of each band.
        agreement: The program's, with labels spread evenly in log rank.
        right_label: That of always giving the right label.
        reordered: That of the model itself, with the pairs in another order.
        without: The program's without each term, after the others were briefly fitted again.
        refitted: The control for those: the program with every term, fitted again in the same way.
        bands: For each ``band``: the ``exposure`` of its labels in training, the ``agreement``, the share of answers
            from ``outside`` and the ``predicted_outside``, and the size of the ``terms``.
        program: The `Program`.

    Examples:
        >>> mechicl.check_program(model, episodes=8, contexts=64).bands[0].band
        '1 to 10'
    """

    episodes: int
    agreement: Estimate
    right_label: Estimate
    reordered: Estimate
    without: dict[str, Estimate]
    refitted: Estimate
    bands: list[BandTerms]
    program: Program = field(repr=False)

    def tables(self) -> dict[str, Table]:
        predictors = {
            "always the right label": self.right_label,
            "the program": self.agreement,
            "fitted again with every term": self.refitted,
            **{f"fitted again without {term}": found for term, found in self.without.items()},
            "the model, with the pairs in another order": self.reordered,
        }
        measures = "agreement", "outside", "predicted_outside"
        return {
            "agreement": Table.of(
                "How often each predictor gives the model's answer, with labels spread evenly in log rank.",
                ["predictor", "measure"],
                {(name, "agreement"): found for name, found in predictors.items()},
                spec=".3f",
            ),
            "bands": Table.of(
                "The program with both labels from one band, and how often the model and it answer from outside.",
                ["band", "measure"],
                {(each.band, measure): getattr(each, measure) for each in self.bands for measure in measures},
            ),
            "terms": Table.of(
                "The terms, by a label's exposure: how often it was the answer in training. Match and memory are the "
                "typical size of what each adds to one label's score against the other's.",
                ["band", "term"],
                {
                    (each.band, name): size
                    for each in self.bands
                    for name, size in ({"exposure": each.exposure} | each.terms).items()
                },
                specs={"exposure": ",.0f"},
            ),
        }

    def summary(self) -> list[str]:
        most = min(self.without, key=lambda term: self.without[term].value)
        lost = self.refitted.value - self.without[most].value
        needs = f", and loses most without {most} ({lost:.2f})" if lost >= 0.005 else ""
        return [
            f"The program gives the model's answer in {self.agreement.value:.0%} of the episodes{needs}. The model "
            f"agrees with itself in {self.reordered.value:.0%}, when the pairs are in another order."
        ]

    def figure(self) -> Figure:
        """The terms against exposure: those of the lookup, and those of the copy."""
        figure = Figure(figsize=(9, 3.5), layout="constrained")
        trained = [each for each in self.bands if each.exposure > 0]
        panels = {"The lookup": ("match", "memory"), "The copy": ("copy strength", "rivalry", "prior")}
        for ax, (title, names) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for name in names:
                ax.plot([each.exposure for each in trained], [each.terms[name] for each in trained], "o-", label=name)
            ax.set(title=title, xlabel="times that a label was the answer in training", ylabel="size of the term")
            ax.set_xscale("log" if trained else "linear")
            ax.legend(frameon=False)
        seaborn.despine(figure)
        return figure
