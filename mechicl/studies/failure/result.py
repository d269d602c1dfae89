"""An explanation of the selection failure, and how it is shown."""

from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from mechicl.studies.failure import plots, tables
from mechicl.studies.failure.findings import Finding
from mechicl.studies.failure.interventions import HYPOTHESES
from mechicl.studies.failure.verdict import causes, counts, judge, sole_cause
from mechicl.studies.shape import Study
from mechicl.studies.table import Table, nonempty
from mechicl.text import print_text


@dataclass(frozen=True)
class Explanation(Study):
    """What `explain_failure` returns.

    Attributes:
        induction_heads: The induction heads, best first.
        reference_band: The band that the others are compared with. It is the middle ranks, unless they fail and
            another band does far better.
        findings: One for each band, and last for the labels that training never shows. Each has its ``band``; the
            accuracies ``two_choice``, ``full`` and ``outside``, and their ``gap``; the ``factors`` of the right label's
            margin, and the ``shortfall`` that each causes; the direct logit attribution of the ``right_label``, and of
            the same under images of its ``own_class``; the wrong labels that are ``winners``; and the ``effects`` of
            the interventions, if the band fails.
        episodes: Episodes of each band.
        copy_dimensions: How many directions hold 95% of the variance of the trained labels' copy vectors, if some band
            fails.

    Examples:
        >>> explanation.findings[0].band, explanation.findings[-1].band
        ('1 to 10', 'never trained')
    """

    induction_heads: list[str]
    reference_band: str
    findings: list[Finding]
    episodes: int
    copy_dimensions: int | None

    @property
    def failing(self) -> list[Finding]:
        """The bands whose failure was put to the interventions."""
        return [finding for finding in self.findings if finding.effects]

    def measurements(self) -> dict[str, Any]:
        return super().measurements() | {
            "causes": {each.band: causes(each) for each in self.failing},
            "sole_cause": {each.band: sole_cause(each) for each in self.failing},
            "counts": {each.band: [key for key in each.effects if counts(each.effects[key])] for each in self.failing},
        }

    def tables(self) -> dict[str, Table]:
        accuracy = tables.accuracy(self.findings)
        if not self.failing:
            return {"accuracy": accuracy}
        winners = {finding.band: finding.winners for finding in self.findings if finding.winners}
        return nonempty(
            accuracy=accuracy,
            right_label=tables.right_label(self.findings),
            factors=tables.factors(self.findings, self.copy_dimensions),
            shortfall=tables.shortfall(self.findings, self.reference_band),
            winners=tables.winners(winners),
            winners_margin=tables.winners_margin(winners),
            winners_sources=tables.winners_sources(winners),
            winners_neurons=tables.winners_neurons(winners),
            effects=tables.effects(self.failing),
        )

    def summary(self) -> list[str]:
        return judge(self.findings, self.episodes, self.reference_band, self.induction_heads)

    def methods(self) -> list[str]:
        """What each explanation that was tested claims, and its intervention."""
        tested = [test for test in HYPOTHESES if any(test.name in finding.effects for finding in self.findings)]
        return [f"{test.name.capitalize()}: {test.claim}. Test: {test.intervention}." for test in tested]

    def show(self) -> None:
        for table in self.tables().values():
            table.show()
        for paragraph in self.methods():
            print_text(paragraph)
        print("\nVerdict")
        for paragraph in self.summary():
            print_text(paragraph)

    def figure(self) -> Figure:
        return plots.plot_findings(self.findings, self.reference_band)

    def diagram(self) -> Figure:
        """The top of the figure by itself: the steps of the copy, and the logits that each loses."""
        return plots.plot_mechanism(self.findings, self.reference_band)
