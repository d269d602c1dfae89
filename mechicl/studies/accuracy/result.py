"""A model's accuracies, as a table and a figure."""

from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from mechicl.studies.shape import Study
from mechicl.studies.shared.colours import FULL_OUTPUT, TWO_CHOICE
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table
from mechicl.task.layout import LabelRanks, band_name

SCORINGS = ("two_choice", "full", "outside")
_KINDS = {"icl": "ICL, held-out classes", "icl_trained": "ICL, trained classes", "iwl": "IWL"}


@dataclass(frozen=True)
class Accuracy:
    """One row of `measure_accuracy`.

    Attributes:
        kind: The kind of episode, as for `sample_episodes`.
        ranks: The band of the labels for ICL, and of the classes for IWL. None stands for labels 0 and 1, the two
            rarest, and ``"untrained"`` for those that training never shows.
        two_choice: How often the right label beats the other label of the context.
        full: How often it beats all labels.
        outside: How often the top label is not in the context.

    Examples:
        >>> row = mechicl.measure_accuracy(model, 16)[0]
        >>> row.kind, row.ranks
        ('icl', (1, 10))
    """

    kind: str
    ranks: LabelRanks | None
    two_choice: Estimate
    full: Estimate
    outside: Estimate


class Accuracies(list[Accuracy], Study):
    """What `measure_accuracy` returns: a list of `Accuracy` that is also a `Study`.

    Examples:
        >>> mechicl.measure_accuracy(model, 16).tables()["accuracy"].columns
        ['evaluation', 'ranks', 'two choice', 'full', 'outside']
    """

    def measurements(self) -> dict[str, Any]:
        return {"rows": list(self)}

    def tables(self) -> dict[str, Table]:
        caption = (
            "Ranks are the labels' for ICL and the classes' for IWL; 1 is the commonest. The paper tests two labels: "
            "ranks 1 to 2 by its text, and by its code the two rarest, labels 0 and 1. Two-choice sets the right label "
            "against another from the context (chance 0.5), and full output against all labels. An answer is outside "
            "if the context does not show it, as it never shows a right IWL answer. The 95% intervals resample "
            "characters and label pairs for ICL, and classes for IWL."
        )
        cells = {(*_names(row), scoring): getattr(row, scoring) for row in self._by_kind() for scoring in SCORINGS}
        return {"accuracy": Table.of(caption, ["evaluation", "ranks", "measure"], cells)}

    def figure(self) -> Figure:
        rows = self._by_kind()
        places = range(len(rows))
        figure = Figure(figsize=(7, 1.2 + 0.3 * len(rows)), layout="constrained")
        ax = figure.subplots()
        for name, colour, points in (
            ("two-choice", TWO_CHOICE, [row.two_choice for row in rows]),
            ("full output", FULL_OUTPUT, [row.full for row in rows]),
        ):
            ax.plot([point.value for point in points], places, "o", color=colour, label=name)
            ax.hlines(places, [point.low for point in points], [point.high for point in points], color=colour)
        ax.set_yticks(places, [": ".join(_names(row)) for row in rows])
        ax.set(xlabel="accuracy", xlim=(-0.03, 1.03), ylim=(len(rows), -1))
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
        return figure

    def _by_kind(self) -> list[Accuracy]:
        return sorted(self, key=lambda row: list(_KINDS).index(row.kind))


def _names(row: Accuracy) -> tuple[str, str]:
    return _KINDS[row.kind], band_name(row.ranks) if row.ranks else "labels 0 and 1"
