"""An explanation as the page tells it: its diagram from top to bottom, which fits a phone, and each band's cause."""

from dataclasses import dataclass
from itertools import groupby

from mechicl.report.arrays import Json
from mechicl.studies.failure.diagram import Box
from mechicl.studies.failure.names import Cause
from mechicl.studies.failure.result import Explanation
from mechicl.studies.failure.verdict import causes

_MENDS = {Cause.UNDECIDED_LOOKUP: "lookup", Cause.SHORT_OUTPUT_WEIGHTS: "lengths"}
"""The page's names for the interventions."""


@dataclass(frozen=True)
class Tier:
    """Boxes that share the width evenly, each with the bands whose answer is lost there.

    An arrow comes down from the tier above. Its start and its end are shares of the width.
    """

    boxes: list[tuple[Box, list[str]]]
    arrows: list[tuple[float, float]]


def main_causes(explanation: Explanation) -> dict[str, Cause]:
    """For each band that has a cause, the strongest."""
    return {finding.band: found[0] for finding in explanation.failing if (found := causes(finding))}


def tiers(explanation: Explanation) -> list[Tier]:
    ordered = sorted(explanation.roles, key=lambda box: (box.column, box.row))
    rows = [list(row) for _, row in groupby(ordered, key=lambda box: box.column)]
    centres = {box.title: (index + 0.5) / len(row) for row in rows for index, box in enumerate(row)}

    def lost_at(box: Box) -> list[str]:
        return [band for band, cause in main_causes(explanation).items() if cause == box.failure]

    def arrows(row: list[Box]) -> list[tuple[float, float]]:
        ends = [(centres[source], centres[box.title]) for box in row for source in box.reads]
        # Each leans towards its other end, so that two into one box do not meet.
        return [(0.85 * start + 0.15 * end, 0.15 * start + 0.85 * end) for start, end in ends]

    return [Tier([(box, lost_at(box)) for box in row], arrows(row)) for row in rows]


def causes_by_band(explanation: Explanation) -> dict[str, Json]:
    """For each band with a cause: the intervention that undoes it, and the share of the gap which that closes."""
    effects = {finding.band: finding.effects for finding in explanation.failing}
    return {
        band: {"mend": _MENDS[cause], "closed": effects[band][cause].removed.value}
        for band, cause in main_causes(explanation).items()
    }
