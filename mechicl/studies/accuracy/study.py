"""A model's accuracies, with intervals that allow for how few characters and labels they rest on."""

from dataclasses import dataclass

from mechicl.model.episode_model import EpisodeModel
from mechicl.model.sampling import require_own_model
from mechicl.progress import progress
from mechicl.seeds import stream
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import COMMONEST_PAIR, Evaluation, evaluations, icl_by_band
from mechicl.task.layout import UNTRAINED, LabelRanks, Layout
from probes import exact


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


def measure_accuracy(model: EpisodeModel, episodes: int = 2000, seed: int = 0) -> list[Accuracy]:
    """The paper's evaluations, with ICL for each band of label rank.

    Args:
        model: A model from `load` or `train_model`.
        episodes: Episodes of each row.
        seed: The seed of the episodes.

    Returns:
        A list of `Accuracy`, whose intervals resample characters and label pairs.

    Examples:
        >>> sorted({row.kind for row in mechicl.measure_accuracy(model, 16)})
        ['icl', 'icl_trained', 'iwl']
    """
    require_own_model(model)
    layout, rows = model.sampler.layout, []
    plan = [*icl_by_band(layout).values(), *beyond_the_bands(layout), Evaluation("icl", UNTRAINED)]
    with progress("Evaluating", len(plan)) as advance:
        for evaluation in plan:
            rows.append(accuracy(model, evaluation, episodes, seed))
            advance(1)
    return rows


def beyond_the_bands(layout: Layout) -> list[Evaluation]:
    """The paper's pairs of labels, ICL on trained classes, and IWL."""
    named = evaluations(layout)
    recall = [named["iwl_common"], named["iwl_rare"]] if layout.trained > 10 else [named["iwl_common"]]
    return [named["icl_01"], named["icl_trained"], Evaluation("icl_trained"), *recall, COMMONEST_PAIR]


def episodes_of(model: EpisodeModel, evaluation: Evaluation, n: int, seed: int) -> Episodes:
    return evaluation.sample(model.sampler, n, stream(seed, evaluation.kind, device=model.cfg.device))


@exact
def accuracy(model: EpisodeModel, evaluation: Evaluation, n: int, seed: int) -> Accuracy:
    batch, layout = episodes_of(model, evaluation, n, seed), model.sampler.layout
    scores = evaluation.score(lambda part: model.query_logits(part.tokens), batch, layout)
    estimates = map(Bootstrap(batch, layout, evaluation.kind, seed).mean, vars(scores).values())
    return Accuracy(evaluation.kind, evaluation.ranks, *estimates)
