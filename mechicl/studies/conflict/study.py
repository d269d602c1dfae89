"""The whole study of memory against context."""

from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.studies.conflict.matching import measure_match
from mechicl.studies.conflict.presence import class_bands, measure_presence, stages
from mechicl.studies.conflict.result import ConflictStudy
from mechicl.studies.conflict.rivals import measure_rivals
from mechicl.studies.shared.checks import checked_count
from mechicl.studies.shared.reference import Reference
from probes import exact


@exact
def study_conflict(model: HookedModel, episodes: int = 512, seed: int = 0) -> ConflictStudy:
    """Sets memory against the context: which wins and where, who the rivals are, and what weakens the match.

    Args:
        model: A model from `load` or `train_model`.
        episodes: Episodes behind each figure.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next two.

    Returns:
        A `ConflictStudy`, which `plot` draws.

    Examples:
        >>> mechicl.study_conflict(model, episodes=16).stages
        ['embedding', 'L0 attention', 'L0 MLP', 'L1 attention', 'L1 MLP']
    """
    episodes = checked_count("episodes", episodes)
    reference = Reference(model, seed)
    say("Setting memory against the context ...")
    presence = [measure_presence(model, ranks, episodes, seed + 1) for ranks in class_bands(reference.layout)]
    rivals = [found for band in reference.bands if (found := measure_rivals(reference, band, episodes))]
    return ConflictStudy(list(stages(model)), presence, rivals, measure_match(reference, episodes))
