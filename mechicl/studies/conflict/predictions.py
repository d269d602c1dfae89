"""What we expected of omniglot-paper-28, committed before the study first ran on it or on any other ranking.

We knew that memory wins conflicts of its ten commonest classes, and that common labels lower its induction score.
"""

from collections.abc import Callable

from mechicl.studies.conflict.dial import Trial
from mechicl.studies.conflict.study import ConflictStudy

Outcome = tuple[str, bool]
"""What was measured, and whether the prediction held."""


def _both(study: ConflictStudy) -> Outcome:
    return f"{study.presence[0].both}", study.presence[0].both.value > 0.8


def _first(study: ConflictStudy) -> Outcome:
    found = study.presence[0]
    early = found.leads_from in ("embedding", "L0 attention", "L0 MLP")
    return f"from {found.leads_from}", early and found.memory[-1].value > found.context[-1].value


def _rivals(band: str, memory_s: bool) -> Callable[[ConflictStudy], Outcome]:
    """It holds if the expected share lies above the other's interval."""

    def outcome(study: ConflictStudy) -> Outcome:
        [found] = (each for each in study.rivals if each.band == band)
        more, fewer = (found.memory, found.neighbour) if memory_s else (found.neighbour, found.memory)
        return f"{more.value:.2f} against {fewer.value:.2f}", more.value > fewer.high

    return outcome


def _match(study: ConflictStudy) -> Outcome:
    assert study.match
    restored = study.match.held_out.restored("embedding_norm")
    return f"{restored:.2f}", restored >= 0.5


def _unseen(study: ConflictStudy) -> Trial:
    assert study.dial
    return next(trial for trial in study.dial.trials if not trial.found_on)


def _direction(study: ConflictStudy) -> Outcome:
    best = max(each.context.value for each in _unseen(study).steering)
    return f"{best:.2f} at best", best >= 0.8


def _subspace(study: ConflictStudy) -> Outcome:
    [found] = (each.context for each in _unseen(study).subspaces if each.size == 8)
    return f"{found}", found.value < 0.8


PREDICTIONS: dict[str, Callable[[ConflictStudy], Outcome]] = {
    "In over 0.8 of the commonest classes' conflicts, both memory and the context move the logits.": _both,
    "For those classes memory leads from the first MLP on, before an induction head has run.": _first,
    "Under the ten commonest labels, more winning rivals are memory's than resemble the right label.": _rivals(
        "1 to 10", memory_s=True
    ),
    "Under labels of middle rank, more of them resemble the right label than are memory's.": _rivals(
        "800 to 1,200", memory_s=False
    ),
    "Common labels lower the match because their long embeddings dilute the image under LayerNorm: shortening them "
    "brings back half of the lost induction score or more.": _match,
    "One steering vector gives the context 0.8 of the conflicts of common classes that it was not found "
    "on.": _direction,
    "Replacing a subspace of rank 8 does not, since silencing memory leaves those labels' poor copy.": _subspace,
}
