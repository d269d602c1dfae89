"""Scoring episodes in which the context contradicts memory."""

from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.episode_model import EpisodeModel
from mechicl.model.sampling import require_own_model
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.scoring import score_episodes
from mechicl.task.counterfactuals import Pairs
from mechicl.task.episodes import Episodes
from mechicl.task.layout import Layout
from probes import exact


@dataclass(frozen=True)
class ConflictOutcomes:
    """Whose answer the model gives in a conflict, over its full output. The three shares add up to 1.

    Attributes:
        context: The label that the context gives to the query's class.
        memory: A label that the class had in training.
        neither: Any other label.

    Examples:
        >>> print(mechicl.score_conflicts(model, mechicl.sample_pairs(model, "conflict", 16)))
        the context's in 0.00 [0.00, 0.19], memory's in 1.00 [0.81, 1.00], and neither's in 0.00 [0.00, 0.19]
    """

    context: Estimate
    memory: Estimate
    neither: Estimate

    def __str__(self) -> str:
        return f"the context's in {self.context}, memory's in {self.memory}, and neither's in {self.neither}"


@exact
def score_conflicts(model: EpisodeModel, pairs: Pairs) -> ConflictOutcomes:
    """How often the context wins a conflict, how often memory does, and how often neither.

    Args:
        model: A model from `load` or `train_model`, with any hooks of yours on it.
        pairs: What ``sample_pairs(model, "conflict", ...)`` returned.

    Returns:
        The `ConflictOutcomes`. Their 95% intervals resample the classes.

    Examples:
        >>> rare = mechicl.sample_pairs(model, "conflict", 16, class_ranks=(800, 1200))
        >>> mechicl.score_conflicts(model, rare).context.value > 0.5
        True
    """
    require_own_model(model)
    layout = model.sampler.layout
    if not (isinstance(pairs, Pairs) and _are_conflicts(pairs.corrupt[:], layout)):
        raise MechiclError("These are not conflicts: give what sample_pairs(model, 'conflict', n) returned.")
    episodes = pairs.corrupt[:]
    answers = score_episodes(model, episodes).answer
    return outcomes_of(answers, episodes, layout, Bootstrap(episodes, layout, "conflict", 0))


def _are_conflicts(episodes: Episodes, layout: Layout) -> bool:
    query = episodes.classes[:, -1]
    label = episodes.labels[:, -1]
    return bool(((query < layout.trained) & (label // layout.labels_per_class != query)).all())


def outcomes_of(
    answers: Int[Tensor, " n"], episodes: Episodes, layout: Layout, bootstrap: Bootstrap
) -> ConflictOutcomes:
    context = answers == episodes.labels[:, -1]
    memory = answers // layout.labels_per_class == episodes.classes[:, -1]
    return ConflictOutcomes(bootstrap.mean(context), bootstrap.mean(memory), bootstrap.mean(~context & ~memory))
