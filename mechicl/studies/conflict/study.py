"""The whole study of memory against context."""

from dataclasses import dataclass

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.studies.conflict.dial import STEPS, Dial, find_dial
from mechicl.studies.conflict.matching import Match, measure_match
from mechicl.studies.conflict.presence import Presence, class_bands, measure_presence, stages
from mechicl.studies.conflict.rivals import Rivals, measure_rivals
from mechicl.studies.shared.reference import Reference
from probes import exact


@dataclass(frozen=True)
class ConflictStudy:
    """What `study_conflict` found. Its parts are dataclasses, which ``help`` describes.

    Attributes:
        stages: The places where the logit lens reads the query's stream.
        presence: For each band of classes, its `ConflictOutcomes`, and the pulls of ``memory`` and of the
            ``context`` at each stage.
        rivals: For each band of labels that loses ICL episodes to outside labels, the shares of those winners that
            are ``memory``'s guess or a ``neighbour`` of the right label.
        match: The induction score under common labels, and the patches that restore it. None without induction heads.
        dial: The best steering vector, as ``hook``, ``positions`` and ``direction``, and its ``trials`` beside those
            of learned subspaces. None if the search was left out.

    Examples:
        >>> mechicl.study_conflict(model, episodes=16, dial_steps=0).presence[0].outcomes.memory.value
        1.0
    """

    stages: list[str]
    presence: list[Presence]
    rivals: list[Rivals]
    match: Match | None
    dial: Dial | None


@exact
def study_conflict(model: HookedModel, episodes: int = 512, seed: int = 0, dial_steps: int = STEPS) -> ConflictStudy:
    """Sets memory against the context: which wins and where, who the rivals are, and whether a dial can choose.

    Args:
        model: A model from `load` or `train_model`.
        episodes: Episodes behind each figure.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next two.
        dial_steps: The gradient steps for each candidate of the dial, which take most of the time. 0 leaves it out.

    Returns:
        A `ConflictStudy`, which `plot` draws.

    Examples:
        >>> mechicl.study_conflict(model, episodes=16, dial_steps=0).stages
        ['embedding', 'L0 attention', 'L0 MLP', 'L1 attention', 'L1 MLP']
    """
    if not isinstance(dial_steps, int) or dial_steps < 0:
        raise MechiclError(f"dial_steps={dial_steps!r} is out of range: give a whole number, 0 or more.")
    reference = Reference(model, seed)
    say("Setting memory against the context ...")
    presence = [measure_presence(model, ranks, episodes, seed + 1) for ranks in class_bands(reference.layout)]
    rivals = [found for band in reference.bands if (found := measure_rivals(reference, band, episodes))]
    match = measure_match(reference, episodes)
    dial = find_dial(reference, episodes, dial_steps) if dial_steps else None
    return ConflictStudy(list(stages(model)), presence, rivals, match, dial)
