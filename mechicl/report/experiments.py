"""The guided experiments: what each does to many episodes, and one episode that shows it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_pairs
from mechicl.report.examples import foreseen, selection_failure, shared_merit, shows_cause
from mechicl.report.heads import Head, switched_off
from mechicl.studies.failure.names import Cause
from mechicl.studies.program.program import Program
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Scored, score_episodes
from mechicl.studies.table import Table
from mechicl.task.episodes import Episodes
from mechicl.task.layout import Ranks, band_name

LEAST_EFFECT = 0.1
_MOST_CONTROLS = 7

Outcome = Callable[[Scored], Bool[Tensor, " episode"]]
"""Which episodes ended in a certain way."""


@dataclass(frozen=True)
class Stage:
    """One side of an experiment. ``tokens`` are its example, and ``rates`` are over all of its episodes."""

    ranks: str
    tokens: list[int]
    rates: dict[str, Estimate]
    off: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Experiment:
    """It is ``clear`` if it had the effect that it looks for. If not, its example is of what most often happened.

    ``control`` is the lowest two-choice accuracy with as many other heads of the same layer off, if it has that many.
    """

    before: Stage
    after: Stage
    clear: bool
    control: float | None = None


def run_experiments(
    reference: Reference,
    causes: dict[str, Cause],
    heads: list[Head],
    means: Float[Tensor, "layer position head d_head"],
    program: Program | None,
    n: int,
) -> dict[str, Experiment]:
    """``causes`` are by band. A model without a previous-token head lacks that experiment."""
    model = reference.model
    seed = reference.seed + 1
    layout = model.sampler.layout
    middle = layout.middle_ranks()
    ends = {"rarest": layout.rarest_ranks(), "commonest": layout.label_bands()[0]}
    episodes = Band.at(layout, middle).episodes(model, n, seed)
    before = score_episodes(model, episodes)
    changed = {
        name: score_episodes(model, Band.at(layout, each).episodes(model, n, seed)) for name, each in ends.items()
    }
    sought: dict[str, Outcome] = {name: selection_failure for name in ends}
    broken: list[Head] = []
    for broken in _previous_token_heads(heads):
        changed["head"] = score_episodes(model, episodes, [switched_off(head, means) for head in broken])
        sought["head"] = _wrong_preference
        if _is_clear(model, before, changed["head"], _wrong_preference, seed):
            break
    telling = {name: sought[name](after) & foreseen(program, before) for name, after in changed.items()}
    for name, ranks in ends.items():
        telling[name] &= foreseen(program, changed[name])
        if cause := causes.get(band_name(ranks)):
            telling[name] &= shows_cause(reference, cause, changed[name].episodes)
    shared = shared_merit(model, changed["rarest"].episodes, list(telling.values()))
    found = {
        name: _compare(
            model, (middle, before), (ends.get(name, middle), after), sought[name], telling[name] + shared, seed
        )
        for name, after in changed.items()
    }
    if broken:
        after = replace(found["head"].after, off=[head.name for head in broken])
        found["head"] = replace(found["head"], after=after, control=_control(model, episodes, heads, broken, means))
    return found | {"memory": _memory(model, program, n, seed)}


def rates_table(experiments: dict[str, Experiment]) -> Table:
    cells = {
        (name, when, stage.ranks, measure): rate
        for name, experiment in experiments.items()
        for when, stage in (("before", experiment.before), ("after", experiment.after))
        for measure, rate in stage.rates.items()
    }
    caption = "The guided experiments over many episodes. The right label is always the one that the context gives."
    return Table.of(caption, ["experiment", "stage", "ranks", "measure"], cells)


def _previous_token_heads(heads: list[Head]) -> list[list[Head]]:
    """What to try switching off: the best one, and then, since others may stand in for it, all those of its layer."""
    found = [head for head in heads if "previous-token" in head.roles]
    if not found:
        return []
    best = max(found, key=lambda head: head.roles["previous-token"])
    beside = [head for head in found if head.layer == best.layer]
    return [[best], beside] if len(beside) > 1 else [[best]]


def _control(
    model: HookedModel,
    episodes: Episodes,
    heads: list[Head],
    broken: list[Head],
    means: Float[Tensor, "layer position head d_head"],
) -> float | None:
    others = [switched_off(head, means) for head in heads if head.layer == broken[0].layer and head not in broken]
    count = len(broken)
    groups = [others[start : start + count] for start in range(0, len(others) - count + 1, count)][:_MOST_CONTROLS]
    return min((score_episodes(model, episodes, group).two_choice.mean().item() for group in groups), default=None)


def _memory(model: HookedModel, program: Program | None, n: int, seed: int) -> Experiment:
    """Two training classes take each other's labels: those of middle rank if memory wins there, else the commonest."""
    layout = model.sampler.layout
    for ranks in (layout.middle_ranks(), layout.commonest_ranks()):
        pairs = sample_pairs(model, "conflict", n, seed=seed, label_ranks=ranks)
        before = score_episodes(model, pairs.clean)
        after = score_episodes(model, pairs.corrupt)
        merit = foreseen(program, after).float()
        experiment = _compare(model, (ranks, before), (ranks, after), _other_label, merit, seed)
        if experiment.clear and experiment.after.rates["other_label"].value > 0.5:
            break
    return experiment


def _compare(
    model: HookedModel,
    first: tuple[Ranks, Scored],
    second: tuple[Ranks, Scored],
    sought: Outcome,
    merit: Float[Tensor, " episode"],
    seed: int,
) -> Experiment:
    layout = model.sampler.layout
    _, before = first
    _, after = second
    clear = _is_clear(model, before, after, sought, seed)
    fitting = before.full.bool() & sought(after)
    if not (clear and fitting.any()):
        outcomes = torch.stack([_outcome(before), _outcome(after)], dim=1)
        _, kinds, counts = outcomes.unique(dim=0, return_inverse=True, return_counts=True)
        fitting = kinds == counts.argmax()
    example = int(merit.masked_fill(~fitting, -1).argmax())

    def stage(ranks: Ranks, scored: Scored) -> Stage:
        resampled = Bootstrap(scored.episodes, layout, "icl", seed)
        hits = {
            "two_choice": scored.two_choice,
            "full": scored.full,
            "other_label": _other_label(scored),
            "selection_failure": selection_failure(scored),
        }
        rates = {name: resampled.mean(each.float()) for name, each in hits.items()}
        return Stage(band_name(ranks), scored.episodes.tokens[example].tolist(), rates)

    return Experiment(stage(*first), stage(*second), clear)


def _is_clear(model: HookedModel, before: Scored, after: Scored, sought: Outcome, seed: int) -> bool:
    resampled = Bootstrap(after.episodes, model.sampler.layout, "icl", seed)
    rise = resampled.mean(sought(after).float() - sought(before).float())
    return rise.value >= LEAST_EFFECT and rise.low > 0


def _wrong_preference(scored: Scored) -> Bool[Tensor, " episode"]:
    return ~scored.two_choice.bool()


def _other_label(scored: Scored) -> Bool[Tensor, " episode"]:
    return _wrong_preference(scored) & ~scored.outside


def _outcome(scored: Scored) -> Tensor:
    return 2 * scored.two_choice.long() + scored.outside
