"""The search for a dial: one steering vector, or a small subspace, that hands conflicts to the context.

It is found on half of the common classes, and tested on the other half. It is the same in every episode, so it
knows no episode's labels. It is trained on agreeing episodes too, or it could learn to contradict memory blindly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.tools.analysis.interchange import fit_das

import probes
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.seeds import stream
from mechicl.studies.conflict.outcomes import outcomes_of
from mechicl.studies.conflict.presence import class_bands
from mechicl.studies.shared.bands import BATCH
from mechicl.studies.shared.bonus import MASKING, with_bonus
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.task.episodes import Episodes
from mechicl.task.layout import Layout, Ranks, band_name

STRENGTHS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)
RANKS = (1, 2, 4, 8, 16, 32)
STEPS = 150
RANDOM_CONTROLS = 4
_STEP_SIZE = 32
_MOST_LAYERS = 3


@dataclass(frozen=True)
class Setting:
    """The context's and memory's shares of the conflicts, at one ``size``: a vector's strength or a subspace's rank.

    ``agreeing`` is the accuracy where the two agree, and ``random`` is the context's share under the control.
    """

    size: float | int
    context: Estimate
    memory: Estimate
    agreeing: Estimate
    random: Estimate


@dataclass(frozen=True)
class Trial:
    """The dial on one set of classes. ``bonus`` is the context's share under the best flat bonus, an unlimited one."""

    band: str
    found_on: bool
    bonus: Estimate
    steering: list[Setting]
    subspaces: list[Setting]


@dataclass(frozen=True)
class Dial:
    """``direction`` is the steering vector, which is added at ``hook`` and at the ``positions``."""

    hook: str
    positions: list[int]
    direction: list[float]
    trials: list[Trial]


@dataclass(frozen=True)
class _Site:
    hook: str
    positions: list[int]

    def mask(self, model: HookedModel) -> Bool[Tensor, "position 1"]:
        return torch.tensor([[at in self.positions] for at in range(model.cfg.n_ctx)], device=model.cfg.device)


def half_of(layout: Layout, ranks: Ranks, found_on: bool) -> list[int]:
    """Every other character's classes. The ten commonest are too few characters for that, so go by odd and even."""

    def is_found_on(rank: int) -> bool:
        return (rank if ranks[0] == 1 else (rank - 1) // layout.transforms) % 2 == 1

    return [layout.trained - rank for rank in range(ranks[0], ranks[1] + 1) if is_found_on(rank) == found_on]


def conflicts_of(model: HookedModel, ranks: Ranks, found_on: bool, n: int, seed: int) -> Episodes:
    sampler, rng = model.sampler, stream(seed, "dial", ranks, found_on, device=model.cfg.device)
    chosen = half_of(sampler.layout, ranks, found_on)
    pair = torch.tensor(chosen, device=model.cfg.device)[sampler.two_of(range(len(chosen)), n, rng, "classes")]
    return _swapped(sampler.under_own_labels(pair, rng))


def _swapped(episodes: Episodes) -> Episodes:
    return episodes.relabelled(episodes.answers.flip(1))


def find_dial(reference: Reference, n: int, steps: int = STEPS) -> Dial | None:
    """None if there are too few classes to halve."""
    model, seed = reference.model, reference.seed
    halves = partial(half_of, reference.layout)
    bands = [each for each in class_bands(reference.layout)[:2] if halves(each, True)[1:] and halves(each, False)[1:]]
    if not bands:
        return None
    each = max(steps * _STEP_SIZE // (2 * len(bands)), 1)
    conflicts = Episodes.join([conflicts_of(model, ranks, True, each, seed) for ranks in bands])
    lessons = Episodes.join([conflicts, _swapped(conflicts)])
    lessons = lessons[torch.randperm(len(lessons), generator=stream(seed, "dial"))]
    sites, ranks = _sites(model), [rank for rank in RANKS if rank < model.cfg.d_model]
    with progress("Searching for a dial", len(sites) + len(ranks)) as advance:
        fits = []
        for site in sites:
            fits.append((*_fit_direction(model, site, lessons), site))
            advance(1)
        _, direction, site = min(fits, key=lambda fit: fit[0])
        source, bases = _typical(reference, site), {}
        for rank in ranks:
            bases[rank] = _fit_subspace(model, site, lessons, source, rank, seed)
            advance(1)
    test = partial(_trial, reference, site, direction, bases, source, n)
    trials = [test(bands[0], True), *(test(ranks, False) for ranks in bands)]
    return Dial(site.hook, site.positions, direction.tolist(), trials)


def _sites(model: HookedModel) -> list[_Site]:
    """The stream at the embedding and after the attention of a few layers; at the query alone, or everywhere."""
    layers = torch.linspace(0, model.cfg.n_layers - 1, _MOST_LAYERS).long().unique().tolist()
    point = "resid_post" if model.cfg.attn_only else "resid_mid"
    hooks = ["blocks.0.hook_resid_pre", *(f"blocks.{layer}.hook_{point}" for layer in layers)]
    everywhere = list(range(model.cfg.n_ctx))
    # After the last attention, only the query matters.
    return [*(_Site(hook, everywhere[-1:]) for hook in hooks), *(_Site(hook, everywhere) for hook in hooks[:-1])]


def _fit_direction(model: HookedModel, site: _Site, lessons: Episodes) -> tuple[float, Float[Tensor, " d_model"]]:
    """The vector that minimises the cross-entropy of the context's answer, after its loss over the last half."""
    scale = probes.record(model, lessons.tokens[:BATCH], site.hook)[1][site.hook].std()
    vector, mask, losses = torch.zeros_like(model.W_E[0], requires_grad=True), site.mask(model), []
    optimizer, parts = torch.optim.Adam([vector], lr=0.1 * scale.item()), lessons.split(_STEP_SIZE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(parts))
    with torch.enable_grad(), model.hooks([(site.hook, lambda x, hook: x + mask * vector)]):
        for part in parts:
            loss = F.cross_entropy(model.query_logits(part.tokens), part.labels[:, -1])
            (vector.grad,) = torch.autograd.grad(loss, vector)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    return sum(losses[len(losses) // 2 :]), vector.detach()


def _typical(reference: Reference, site: _Site) -> Int[Tensor, "1 position"]:
    """What a subspace is patched from: the ICL episode of held-out images whose stream is nearest to their mean."""
    tokens = reference.episodes.tokens[:BATCH]
    stream = probes.record(reference.model, tokens, site.hook)[1][site.hook][:, site.positions].flatten(1)
    return tokens[(stream - stream.mean(dim=0)).norm(dim=1).argmin(), None]


def _fit_subspace(
    model: HookedModel, site: _Site, lessons: Episodes, source: Int[Tensor, "1 position"], rank: int, seed: int
) -> Float[Tensor, "d_model rank"]:
    at = torch.tensor(site.positions).expand(len(lessons), -1)
    arguments = lessons.tokens, source.expand_as(lessons.tokens), lessons.labels[:, -1], model.query_logits
    options: dict[str, Any] = {"epochs": 1, "batch_size": _STEP_SIZE, "lr": 0.02, "seed": seed}
    with torch.enable_grad():
        found = fit_das(model, site.hook, *arguments, rank=rank, base_positions=at, source_positions=at, **options)
    return found.basis.to(model.W_E)


def _trial(
    reference: Reference,
    site: _Site,
    direction: Float[Tensor, " d_model"],
    bases: dict[int, Tensor],
    source: Int[Tensor, "1 position"],
    n: int,
    ranks: Ranks,
    found_on: bool,
) -> Trial:
    model, layout, seed = reference.model, reference.layout, reference.seed + 1
    conflicts = conflicts_of(model, ranks, found_on, n, seed)
    bootstrap = Bootstrap(conflicts, layout, "conflict", seed)

    def remembered(logits: Tensor, classes: Tensor) -> Tensor:
        return (logits.argmax(dim=-1) // layout.labels_per_class == classes[:, 0]).float()

    def settings(probe: Callable[..., probes.Result], sizes: list[float | int]) -> list[Setting]:
        def run(episodes: Episodes, answers: Tensor, **options: object) -> list[Estimate]:
            values = probe(episodes.tokens, answers, positions=site.positions, keep_episodes=True, **options)
            assert values.per_episode is not None
            return [bootstrap.mean(each) for each in values.per_episode.flatten(1).T]

        random = {"random_controls": RANDOM_CONTROLS, "generator": stream(seed, "random directions")}
        context = run(conflicts, conflicts.answers, metric="accuracy", **random)
        memory = run(conflicts, conflicts.classes[:, -1:], metric=remembered)
        agreeing = run(_swapped(conflicts), conflicts.answers.flip(1), metric="accuracy")
        rows = sizes, context[: len(sizes)], memory, agreeing, context[len(sizes) :]
        return [Setting(*row) for row in zip(*rows, strict=True)]

    steer = partial(probes.steer, model, hook=site.hook, direction=direction, strengths=STRENGTHS)
    patch = partial(probes.patch_subspace, model, source.expand_as(conflicts.tokens), hook=site.hook, basis=bases)
    masked = [
        with_bonus(model.query_logits(part), part, MASKING).argmax(dim=1) for part in conflicts.tokens.split(BATCH)
    ]
    bonus = bootstrap.mean(outcomes_of(torch.cat(masked), conflicts, layout)[0])
    return Trial(band_name(ranks), found_on, bonus, settings(steer, list(STRENGTHS)), settings(patch, list(bases)))
