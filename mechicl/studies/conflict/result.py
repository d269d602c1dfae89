"""The study of conflicts, and its tables."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from mechicl.studies.conflict.matching import PATCHES, Match
from mechicl.studies.conflict.plots import plot_conflict
from mechicl.studies.conflict.presence import Presence
from mechicl.studies.conflict.rivals import FEWEST, LONGLIST, SHORTLIST, Rivals
from mechicl.studies.shape import Study
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table, nonempty


@dataclass(frozen=True)
class ConflictStudy(Study):
    """What `study_conflict` found. Its parts are dataclasses, which ``help`` describes.

    Attributes:
        stages: The places where the logit lens reads the query's stream.
        presence: For each band of classes, its `ConflictOutcomes`, and the pulls of ``memory`` and of the
            ``context`` at each stage.
        rivals: For each band of labels that loses ICL episodes to outside labels, the shares of those winners that
            are ``memory``'s guess or a ``neighbour`` of the right label.
        match: The induction score under common labels, and the patches that restore it. None without induction heads.

    Examples:
        >>> mechicl.study_conflict(model, episodes=16).presence[0].outcomes.memory.value
        1.0
    """

    stages: list[str]
    presence: list[Presence]
    rivals: list[Rivals]
    match: Match | None

    def tables(self) -> dict[str, Table]:
        tables = nonempty(outcomes=_outcomes(self.presence), pulls=_pulls(self.presence), rivals=_rivals(self.rivals))
        return tables | {"match": _match(self.match)} if self.match else tables

    def summary(self) -> list[str]:
        said = []
        if not self.rivals:
            said.append(f"In no band do outside labels win {FEWEST} of the ICL episodes, so there are no rivals.")
        if not self.match:
            said.append("There is no induction head, so no match to explain.")
        return said

    def figure(self) -> Figure:
        return plot_conflict(self.stages, self.presence, self.rivals)


def _outcomes(presence: list[Presence]) -> Table:
    cells = {
        (each.band, measure): share
        for each in presence
        for measure, share in (vars(each.outcomes) | {"held_out": each.held_out}).items()
    }
    caption = (
        "Whose answer the model gives when two training classes of these ranks swap labels in the context. The last "
        "column is full-output ICL with held-out images under the same labels, for which memory has no answer."
    )
    return Table.of(caption, ["band", "measure"], cells)


def _pulls(presence: list[Presence]) -> Table:
    cells = {}
    for each in presence:
        row = each.band, each.leads_from or "no winner"
        cells[*row, "memory"] = each.memory[-1]
        cells[*row, "context"] = each.context[-1]
        cells[*row, "both"] = each.both
        cells[*row, "both_control"] = each.both_control
        cells[*row, "top_two"] = each.top_two
    caption = (
        "The stage from which the winner leads, and the logits by which memory and the context each favour their own "
        "answer. Both are present in an episode if both pulls are positive; the control shows held-out images under "
        "the same labels. The last column is how often the two answers are the model's first two choices."
    )
    return Table.of(caption, ["band", "leads_from", "measure"], cells, specs={"memory": "z.1f", "context": "z.1f"})


def _rivals(rivals: list[Rivals]) -> Table:
    cells = {
        (measure, each.band): share
        for each in rivals
        for measure, share in vars(each).items()
        if isinstance(share, Estimate)
    }
    counts = "; ".join(f"{each.count:,} at ranks {each.band}" for each in rivals)
    caption = (
        f"Of the ICL episodes that an outside label wins ({counts}), the share in which it is memory's first guess for "
        f"the query's image or among its first {SHORTLIST}, or is a neighbour, with one of the {SHORTLIST} output "
        f"weights nearest the right label's. A control takes another episode's list, and a long list has {LONGLIST}. "
        "The last rows are how often the same rival still wins when the labels or the images are drawn afresh."
    )
    return Table.of(caption, ["measure", "band"], cells)


def _match(match: Match) -> Table:
    cells = {}
    for images, found in (("held_out", match.held_out), ("own", match.own)):
        cells["middle", "nothing", "", images] = found.middle
        cells["common", "nothing", "", images] = found.common
        for patch in found.patched:
            cells["common", PATCHES[patch], "middle", images] = found.patched[patch]
            cells["common", PATCHES[patch], "other common", images] = found.controls[patch]
    caption = (
        f"The mean induction score of {', '.join(match.heads)}, on held-out images and on the ten commonest classes' "
        "own in conflict. A patch takes one thing from the same images under middle labels, or as a control under two "
        "other common ones."
    )
    return Table.of(caption, ["labels", "patched", "from", "images"], cells)
