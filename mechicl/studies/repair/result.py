"""Repairs beside their baselines, as a table and a figure."""

from dataclasses import dataclass
from typing import Any

import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl.studies.repair.rewrite import IWL_BUDGET
from mechicl.studies.shape import Study
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.names import Name
from mechicl.studies.table import Table

Setting = int | float | str | None

DESCRIPTION = (
    "Rewriting edits the weights: it replaces each label's output weights by a linear discriminant of its copy vector, "
    "and spares as many of the commonest classes as its setting says. "
    "Rerouting runs the model again with middle-rank labels standing in for the context's, and lifts each label "
    "to its stand-in's logit, or a share of the way. The baselines: amplify multiplies the induction heads' output, "
    "bonus adds a constant for each time that a label is in the context, a sparing bonus gives none to the classes "
    "that the rewrite spares, and mask forbids all other labels."
)


class Method(Name):
    """A repair or a baseline."""

    NONE = "none"
    REWRITE = "rewrite"
    REROUTE = "reroute"
    AMPLIFY = "amplify"
    BONUS = "bonus"
    SPARING_BONUS = "sparing bonus"
    MASK = "mask"
    RETRAIN = "retrain"


_STYLES = {
    Method.NONE: "ko",
    Method.REWRITE: "C9o-",
    Method.REROUTE: "C5o-",
    Method.AMPLIFY: "C8.-",
    Method.BONUS: "C4.-",
    Method.SPARING_BONUS: "C6.-",
    Method.MASK: "C7s",
    Method.RETRAIN: "C2D",
}


@dataclass(frozen=True)
class Point:
    """Full-output ICL accuracy, averaged over the bands of trained labels, and IWL on the ten commonest classes.

    ``non_bursty`` is the accuracy on training's non-bursty episodes, which ask for the recall of other classes too.
    """

    repair: str
    setting: Setting
    icl: Estimate
    iwl: Estimate
    by_band: dict[str, float]
    non_bursty: Estimate
    two_choice: float
    """With the repair, and averaged as ``icl`` is."""


@dataclass(frozen=True)
class Repairs(Study):
    """What `measure_repairs` returns.

    Attributes:
        points: One for each repair and setting. Each has the full-output ``icl`` and the ``two_choice`` accuracy as
            means over the bands, ``by_band``, ``iwl`` on the ten commonest classes, and the accuracy on ``non_bursty``
            training episodes.
        two_choice: The unrepaired model's two-choice accuracy, as a mean over the bands.
        spared: The setting of the rewrite that `repair_model` makes, or None if it would make none.

    Examples:
        >>> repairs.unrepaired.repair, repairs.points[-1].repair
        ('none', 'mask')
    """

    points: list[Point]
    two_choice: float
    spared: int | None

    @property
    def rewritten(self) -> Point | None:
        return next(
            (point for point in self.points if (point.repair, point.setting) == (Method.REWRITE, self.spared)), None
        )

    def gap_closed(self, point: Point) -> float | None:
        """Its rise in full-output ICL, as a share of the unrepaired model's gap, if that has one."""
        gap = self.two_choice - self.unrepaired.icl.value
        return (point.icl.value - self.unrepaired.icl.value) / gap if gap > 0 else None

    def best_within_budget(self, method: str) -> Point:
        """The setting of a method with the best ICL for at most 0.05 of IWL, or else the unrepaired model."""
        least = self.unrepaired.iwl.value - IWL_BUDGET
        cheap = [point for point in self.points if point.repair == method and point.iwl.value >= least]
        return max([self.unrepaired, *cheap], key=lambda point: point.icl.value)

    @property
    def rerouted(self) -> Point:
        return next(point for point in self.points if (point.repair, point.setting) == (Method.REROUTE, 1))

    @property
    def unrepaired(self) -> Point:
        return self.points[0]

    @property
    def target(self) -> float:
        """Halfway from the unrepaired model's full-output accuracy to its two-choice accuracy."""
        return (self.unrepaired.icl.value + self.two_choice) / 2

    def meets_target(self, point: Point) -> bool:
        return point.icl.value >= self.target and point.iwl.value >= self.unrepaired.iwl.value - IWL_BUDGET

    def measurements(self) -> dict[str, Any]:
        return super().measurements() | {"target": self.target}

    def tables(self) -> dict[str, Table]:
        cells: dict[tuple[str, ...], Estimate | float | None] = {}
        for point in self.points:
            setting = "" if point.setting is None else str(point.setting)
            row = point.repair, setting, "met" if self.meets_target(point) else ""
            cells[*row, "icl"] = point.icl
            cells[*row, "gap_closed"] = self.gap_closed(point)
            cells[*row, "two_choice"] = point.two_choice
            cells[*row, "iwl"] = point.iwl
            cells[*row, "non_bursty"] = point.non_bursty
        caption = (
            "ICL is by full output, as a mean over the bands of label rank, and IWL is on the ten commonest classes. "
            "Non-bursty training episodes ask for the recall of other classes too. The target is ICL of "
            f"{self.target:.2f}, halfway to two-choice accuracy ({self.two_choice:.2f}), for at most "
            f"{IWL_BUDGET} of IWL."
        )
        keys = ["repair", "setting", "target", "measure"]
        return {"repairs": Table.of(caption, keys, cells, specs={"gap_closed": "z.0%"})}

    def summary(self) -> list[str]:
        if (after := self.rewritten) is None:
            return [f"No rewrite raises this model's ICL for at most {IWL_BUDGET} of IWL."]
        before = self.unrepaired
        closed = self.gap_closed(after)
        closes = "" if closed is None else f", which closes {closed:.0%} of the gap"
        flat = self.best_within_budget(Method.BONUS).icl.value
        sparing = self.best_within_budget(Method.SPARING_BONUS).icl.value
        like_it = f", and one that spares the same classes {sparing:.2f}" if self.spared else ""
        return [
            f"The chosen rewrite spares the {self.spared} commonest classes. It takes full-output ICL from "
            f"{before.icl} to {after.icl}{closes}, and IWL from {before.iwl} to {after.iwl}. For at most {IWL_BUDGET} "
            f"of IWL, a flat bonus reaches ICL of {flat:.2f}{like_it}."
        ]

    def figure(self) -> Figure:
        """ICL against IWL on the commonest classes, and against the recall that training's own episodes ask for."""
        figure = Figure(figsize=(10.5, 4.2), layout="constrained")
        common, drawn = figure.subplots(1, 2, sharey=True)
        self.draw(common)
        self._draw_points(drawn, "non_bursty")
        drawn.set(xlabel="accuracy on non-bursty training episodes")
        figure.legend(*common.get_legend_handles_labels(), loc="outside right center", frameon=False)
        return figure

    def draw(self, ax: Axes) -> None:
        """The first of those, into a figure of your own."""
        least = self.unrepaired.iwl.value - IWL_BUDGET
        aim = f"half the gap, for\n{IWL_BUDGET} of IWL"
        ax.fill_between([least, 1.02], self.target, 1, color="0.88", linewidth=0, label=aim)
        self._draw_points(ax, "iwl")
        ax.set(xlabel="IWL, ten commonest classes", ylabel="full-output ICL, mean over bands", xlim=(-0.02, 1.02))

    def _draw_points(self, ax: Axes, recall: str) -> None:
        for name, style in _STYLES.items():
            points = [point for point in self.points if point.repair == name][:: -1 if name == Method.REWRITE else 1]
            if not points:
                continue
            points = [self.unrepaired, *points] if style.endswith("-") else points
            across = [getattr(point, recall).value for point in points]
            up = [point.icl.value for point in points]
            ax.plot(across, up, style, label=name, zorder=3 if name == Method.NONE else 2)
        if chosen := self.rewritten:
            ax.plot(getattr(chosen, recall).value, chosen.icl.value, "C9*", markersize=15, label="the chosen rewrite")
        seaborn.despine(ax=ax)
