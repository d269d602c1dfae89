"""A model's accuracies, with intervals that allow for how few characters and labels they rest on."""

from mechicl.model.episode_model import EpisodeModel
from mechicl.model.sampling import require_own_model
from mechicl.progress import progress
from mechicl.seeds import stream
from mechicl.studies.accuracy.result import Accuracies, Accuracy
from mechicl.studies.shared.checks import checked_count, checked_seed
from mechicl.studies.shared.intervals import Bootstrap
from mechicl.studies.shared.scoring import score_episodes
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import COMMONEST_PAIR, Evaluation, evaluations, icl_by_band
from mechicl.task.layout import UNTRAINED, Layout
from probes import exact


def measure_accuracy(model: EpisodeModel, episodes: int = 2000, seed: int = 0) -> Accuracies:
    """The paper's evaluations, with ICL for each band of label rank.

    Args:
        model: A model from `load` or `train_model`.
        episodes: Episodes of each row.
        seed: The seed of the episodes.

    Returns:
        The `Accuracies`: a list of `Accuracy`, whose intervals resample characters and label pairs.

    Examples:
        >>> sorted({row.kind for row in mechicl.measure_accuracy(model, 16)})
        ['icl', 'icl_trained', 'iwl']
    """
    require_own_model(model)
    episodes = checked_count("episodes", episodes)
    seed = checked_seed(seed)
    layout = model.sampler.layout
    rows = Accuracies()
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
    layout = model.sampler.layout
    batch = episodes_of(model, evaluation, n, seed)
    scored = score_episodes(model, batch)
    bootstrap = Bootstrap(batch, layout, evaluation.kind, seed)
    return Accuracy(
        kind=evaluation.kind,
        ranks=evaluation.ranks,
        two_choice=bootstrap.mean(scored.two_choice),
        full=bootstrap.mean(scored.recalled(evaluation.synonyms(layout))),
        outside=bootstrap.mean(scored.outside),
    )
