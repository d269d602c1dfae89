"""The program set against the model, on characters that neither was trained or fitted on."""

from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.seeds import stream
from mechicl.studies.program.equations import Term
from mechicl.studies.program.examples import episodes_of_all_ranks
from mechicl.studies.program.fitting import CONTEXTS, Fit
from mechicl.studies.program.program import OUTSIDE, Program, answers_of
from mechicl.studies.program.result import BandTerms, ProgramCheck
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.checks import checked_count
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.scoring import score_episodes
from probes import exact

_REFIT = 0.1
"""The share of a whole fit's steps in which the other terms may make up for a missing one."""
_EPISODES_FOR_EACH_IN_A_BAND = 8


@exact
def check_program(model: HookedModel, episodes: int = 512, seed: int = 0, *, contexts: int = CONTEXTS) -> ProgramCheck:
    """Fits the program, and measures how often it gives the model's answer: in all, by band, and without each term.

    Args:
        model: A model from `load` or `train_model`.
        episodes: ICL episodes of held-out classes in each band. Eight times as many have labels spread evenly in log
            rank.
        seed: The program is fitted with this seed, and every figure comes from the episodes of the next.
        contexts: As for `fit_program`.

    Returns:
        A `ProgramCheck`.

    Examples:
        >>> check = mechicl.check_program(model, episodes=8, contexts=400)
        >>> list(check.without)[:2]
        ['match', 'memory']
    """
    episodes = checked_count("episodes", episodes, most=100_000)
    fit = Fit.of(model, contexts, seed)
    program = fit.program()
    layout = model.sampler.layout
    rng = stream(seed + 1, "program check", device=model.cfg.device)
    batch = episodes_of_all_ranks(model, _EPISODES_FOR_EACH_IN_A_BAND * episodes, seed + 1, rng)
    answers = answers_of(score_episodes(model, batch))
    resampled = Bootstrap(batch, layout, "icl", seed + 1)

    def agreement(predicted: Int[Tensor, " n"]) -> Estimate:
        return resampled.mean(predicted == answers)

    reordered = model.sampler.shuffled(batch.tokens[:, ::2], batch.classes, batch.labels, rng)
    bands = [Band.at(layout, ranks) for ranks in (*layout.label_bands(), None)]
    return ProgramCheck(
        episodes=episodes,
        agreement=agreement(program.predict(batch.tokens)),
        right_label=agreement(batch.labels[:, -1]),
        reordered=agreement(answers_of(score_episodes(model, reordered))),
        without={term: agreement(fit.without(term, _REFIT).predict(batch.tokens)) for term in Term},
        refitted=agreement(fit.without(None, _REFIT).predict(batch.tokens)),
        bands=[_check_band(program, band, episodes, seed + 1) for band in bands],
        program=program,
    )


def _check_band(program: Program, band: Band, n: int, seed: int) -> BandTerms:
    model = program.model
    batch = band.episodes(model, n, seed)
    resampled = Bootstrap(batch, model.sampler.layout, "icl", seed)
    answers = answers_of(score_episodes(model, batch))
    predicted = program.predict(batch.tokens)
    terms = program.terms(batch.tokens)
    is_right = batch.labels[:, :-1] == batch.labels[:, -1:]
    labels = program.labels
    own = slice(band.labels.start, band.labels.stop)
    return BandTerms(
        band=band.name,
        exposure=_exposure(model)[own].mean().item(),
        agreement=resampled.mean(predicted == answers),
        outside=resampled.mean(answers == OUTSIDE),
        predicted_outside=resampled.mean(predicted == OUTSIDE),
        terms={
            "match": _difference(terms["match"], is_right).square().mean().sqrt().item(),
            "memory": _difference(terms["memory"], is_right).square().mean().sqrt().item(),
            "copy strength": labels.copy_strength[own].mean().item(),
            "rivalry": labels.rivalry[own].mean().item(),
            "prior": labels.prior[own].mean().item(),
        },
    )


def _difference(values: Float[Tensor, "n pair"], is_right: Bool[Tensor, "n pair"]) -> Float[Tensor, " n"]:
    right, wrong = ((values * side).sum(dim=1) / side.sum(dim=1) for side in (is_right, ~is_right))
    return right - wrong


def _exposure(model: HookedModel) -> Float[Tensor, " label"]:
    """How many training episodes are expected to have had each label as their answer."""
    layout = model.sampler.layout
    config = model.config
    class_ranks = (layout.ranks() - 1) // layout.labels_per_class + 1
    shares = class_ranks.double() ** (0 if config.cycle_ranks else -config.alpha)
    shares[layout.trained_labels :] = 0
    return shares / shares.sum() * model.steps_trained * config.batch_size
