"""Ablation of any set of heads, MLPs and neurons."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Integer
from torch import Generator, Tensor

from probes.backends.hooks.shifting import require_writable
from probes.core.averaging import Measured, average
from probes.core.checks import (
    MOST_CONTROLS,
    Model,
    ProbeError,
    check_choice,
    check_count,
    checked_generator,
    checked_indices,
    holds,
)
from probes.core.metrics import Function, Metric
from probes.core.modes import probe
from probes.core.moments import at_least_float32
from probes.core.prompts import Batch, Mask, Positions, Prompts
from probes.core.replacing import Point, Units, as_units, by_point, count_units, run_replacing
from probes.core.result import Axes, Result
from probes.core.running import run, watch
from probes.core.sites import SITES, Component, parse_activations
from probes.core.task_layout import TaskLayout, moved

MODES = ("zero", "mean", "resample")


@probe
def ablate(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    components: str | Iterable[str],
    *,
    mode: str = "mean",
    reference_tokens: Integer[Tensor, "reference position"] | None = None,
    positions: Positions = None,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    reference_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """Ablation: the metric with the outputs of some heads, MLPs or neurons all replaced at once.

    Args:
        components: Names such as ``L3H5`` for a head, ``L3H5.k`` for its query, key or value, ``L3MLP`` for an MLP
            and ``L3N17`` for a neuron.
        mode: ``zero`` writes zeros, ``mean`` each position's mean over the references, and ``resample`` the activation
            of the same row of the references.
        reference_tokens: The prompts that replacements come from. By default ``mean`` uses ``tokens``, and ``resample``
            gives each episode the activations of the one before it. For a task or pairs, both use the counterfactuals.
        positions: A list of positions, in which -1 is the last real token; a mask; or a task's roles. By default, all.
        reference_mask: The references' padding. By default, references of the tokens' shape are padded as those are.
            For a mean, padded episodes are lined up at their last real tokens.

    Returns:
        A `Result` without axes. Its baseline ``intact`` is the metric without the ablation.

    Examples:
        >>> heads = [f"L1H{head}" for head in range(8)]
        >>> result = probes.ablate(model, episodes.tokens, episodes.answers, heads, mode="zero")
        >>> bool(result.values < result.baselines["intact"] / 2)
        True
    """
    prompts = Prompts(model, tokens, attention_mask)
    reference = _reference(prompts, mode, reference_tokens, reference_mask)
    ablation = _Ablation(prompts, reference, answers, mode, positions, metric, at, batch_size, keep_episodes)
    return ablation.run([[parse_activations(model, components)]], {"group": ["named"]}).select(group="named")


@probe
def ablation_curve(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    ranked: Sequence[str],
    *,
    sizes: Iterable[int] | None = None,
    random_groups: int = 5,
    generator: Generator | None = None,
    mode: str = "mean",
    reference_tokens: Integer[Tensor, "reference position"] | None = None,
    positions: Positions = None,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    reference_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """The metric as ever more components are ablated together, beside random groups of the same size.

    A random group has as many heads, MLPs and neurons as the ranked one, drawn from the whole model. Its interval is
    over episodes, for the groups that were drawn.

    Args:
        ranked: Components, named as for `ablate`, in the order in which to ablate them.
        sizes: How many of them to ablate. By default, every number from none to all.
        random_groups: The number of random groups that the control is a mean of, up to 1,000.
        mode: ``zero`` writes zeros, ``mean`` each position's mean over the references, and ``resample`` the activation
            of the same row of the references.
        reference_tokens: The prompts that replacements come from. By default ``mean`` uses ``tokens``, and ``resample``
            gives each episode the activations of the one before it. For a task or pairs, both use the counterfactuals.
        positions: A list of positions, in which -1 is the last real token; a mask; or a task's roles. By default, all.
        reference_mask: The references' padding. By default, references of the tokens' shape are padded as those are.
            For a mean, padded episodes are lined up at their last real tokens.

    Returns:
        A `Result` with the axes group (``ranked`` and ``random``) and size, and the baseline ``intact``.

    Examples:
        >>> result = probes.ablation_curve(model, episodes.tokens, episodes.answers, ["L1H0", "L1H1"], random_groups=2)
        >>> list(result.axes)
        ['group', 'size']
    """
    prompts = Prompts(model, tokens, attention_mask)
    reference = _reference(prompts, mode, reference_tokens, reference_mask)
    ablation = _Ablation(prompts, reference, answers, mode, positions, metric, at, batch_size, keep_episodes)
    check_count("random_groups", random_groups, most=MOST_CONTROLS)
    order = parse_activations(model, ranked)
    if len(set(order)) < len(order):
        raise ProbeError("A component is ranked twice: name each once.")
    counts = sorted(checked_indices("size", sizes, len(order) + 1))
    generator = checked_generator(generator)
    draws = [_random_like(model, order, generator) for _ in range(random_groups)]
    cells = [[group[:size] for group in groups] for groups in ([order], draws) for size in counts]
    return ablation.run(cells, {"group": ["ranked", "random"], "size": counts})


def _random_like(model: Model, components: list[Component], generator: Generator) -> list[Component]:
    pools = {}
    for site in sorted({component.site for component in components}):
        units = range(count_units(model, site)) if SITES[site].unit else [None]
        layers = range(1 if site == "resid_pre" else model.cfg.n_layers)
        pool = [Component(site, layer, unit) for layer in layers for unit in units]
        order = torch.randperm(len(pool), generator=generator, device=generator.device)
        pools[site] = [pool[index] for index in order.tolist()]
    return [pools[component.site].pop() for component in components]


def _replace(mask: Tensor, stand_in: Tensor | float, activation: Units) -> Units:
    return torch.where(mask, stand_in, activation)


def _reference(prompts: Prompts, mode: str, tokens: Tensor | None, mask: Mask) -> Prompts:
    """For ``resample``, its ``twins`` pair up with the prompts. For ``mean``, they are what to average."""
    check_choice("mode", mode, MODES)
    model = prompts.model
    if prompts.layout:
        return prompts
    if tokens is None:
        alike = prompts.batches(len(prompts)) if mode == "resample" else []
        if (mode == "mean" and len(prompts) == 1) or any(len(batch.tokens) == 1 for batch in alike):
            raise ProbeError(
                f"{mode} ablation of one episode by itself changes nothing: give reference_tokens, or more episodes "
                "of each length."
            )
        tokens = prompts.tokens.clone()
        for batch in alike:
            tokens[batch.rows] = tokens[batch.rows].roll(1, dims=0)
    if mode == "resample" or (mask is None and getattr(tokens, "shape", None) == prompts.tokens.shape):
        if mask is not None and not holds(Prompts(model, tokens, mask, "reference_mask").real == prompts.real):
            raise ProbeError("resample pairs each episode with one reference: pad the two alike.")
        return Prompts.paired(model, prompts.tokens, tokens, prompts.real)
    reference = Prompts(model, tokens, mask, "reference_mask")
    if reference.width != prompts.width:
        raise ProbeError(f"The reference tokens must have {prompts.width} positions, as the tokens do.")
    return reference


class _Ablation:
    def __init__(
        self,
        prompts: Prompts,
        reference: Prompts,
        answers: Tensor,
        mode: str,
        positions: Positions,
        metric: str | Function,
        at: Positions,
        batch_size: int | None,
        keep_episodes: bool,
    ) -> None:
        self.model = prompts.model
        self.prompts = prompts
        self.reference = reference
        self.mode = mode
        self.metric = Metric.over(prompts, metric, answers, at)
        self.positions = prompts.positions(positions)
        self.batch_size = batch_size
        self.average = partial(average, prompts, batch_size=batch_size, keep_episodes=keep_episodes)
        if prompts.layout and mode != "zero":
            prompts.layout.require_partners(self.positions)
            self.positions = self.positions & (prompts.layout.partners[:, 0] >= 0)
        elif mode == "mean" and not holds((prompts.to_end <= reference.to_end.max()) | ~self.positions):
            raise ProbeError("All references are padding at a position to ablate: give one as long as each episode.")

    def run(self, cells: list[list[list[Component]]], axes: Axes) -> Result:
        """Each cell is the mean over its groups."""
        masks = [[self._masks(group) for group in groups] for groups in cells]
        points = sorted({point for groups in masks for group in groups for point in group})
        specimen = self.prompts.batches(self.batch_size)[0].tokens
        require_writable(self.model, [point.hook for point in points if SITES[point.site].unit == "head"], specimen)
        means = {}
        if self.mode == "mean":
            means = self._task_means(self.prompts.layout, points) if self.prompts.layout else self._means(points)

        def ablated(batch: Batch) -> Measured:
            places = batch.of(self.prompts.layout.slots) if self.prompts.layout else slice(-len(batch.columns), None)
            stand_ins = {point: mean[places] for point, mean in means.items()}
            if self.mode == "resample":
                stand_ins = self._read(batch, points)
            metric = self.metric.of(batch)
            logits = run(self.model, batch.tokens, at=metric.at)
            metric = metric.against(logits)
            values = []
            for groups in masks:
                runs = [metric(self._logits(batch, group, stand_ins) if group else logits) for group in groups]
                values.append(torch.stack(runs).mean(dim=0))
            return torch.stack(values).view(*map(len, axes.values()), -1), {"intact": metric(logits)}

        return self.metric.bounded(self.average(ablated, self.metric.quantity, axes))

    def _logits(
        self, batch: Batch, masks: dict[Point, Tensor], stand_ins: dict[Point, Tensor]
    ) -> Float[Tensor, "row output"]:
        where = batch.of(self.positions)[..., None, None]
        replacements = {
            point: partial(_replace, where & units, stand_ins.get(point, 0.0)) for point, units in masks.items()
        }
        return run_replacing(self.model, batch.tokens, replacements, self.metric.of(batch).at)

    def _masks(self, group: list[Component]) -> dict[Point, Bool[Tensor, "unit 1"]]:
        masks = {}
        for point, units in by_point(group).items():
            masks[point] = self.positions.new_zeros(count_units(self.model, point.site), 1)
            masks[point][units] = True
        return masks

    def _read(self, batch: Batch, points: list[Point]) -> dict[Point, Units]:
        """The references' activations. A task's are moved to its prompts' positions."""
        layout = self.prompts.layout
        tokens = batch.twins if layout else batch.of(self.reference.twins)
        _, cache = watch(self.model, tokens, [point.hook for point in points])
        found = {point: as_units(self.model, point.site, cache[point.hook], tokens.shape) for point in points}
        return {point: moved(x, batch.of(layout.partners[:, 0]), 0) for point, x in found.items()} if layout else found

    def _task_means(self, layout: TaskLayout, points: list[Point]) -> dict[Point, Float[Tensor, "slot unit width"]]:
        """Each episode counts once, and what only fills a row after its answer does not count."""
        counts = torch.zeros(int(layout.slots.max()) + 1, device=layout.slots.device)
        sums: dict[Point, Tensor] = {}
        for batch in self.prompts.batches(self.batch_size):
            counted = batch.of(self.positions)
            if (at := self.metric.of(batch).at) is not None:
                counted = counted & (at.flip(1).cumsum(dim=1).flip(1) > 0)
            slots = batch.of(layout.slots)[counted]
            weight = 0.5 if batch.forked else 1.0
            counts += weight * slots.bincount(minlength=len(counts))
            for point, activation in self._read(batch, points).items():
                rows = at_least_float32(activation[counted])
                if point not in sums:
                    sums[point] = rows.new_zeros(len(counts), *rows.shape[1:])
                sums[point].index_add_(0, slots, rows, alpha=weight)
        return {point: total / counts.clamp(min=0.5)[:, None, None] for point, total in sums.items()}

    def _means(self, points: list[Point]) -> dict[Point, Float[Tensor, "position unit width"]]:
        sums: dict[Point, Tensor] = {}
        for batch in self.reference.batches(self.batch_size):
            at_the_end = replace(batch, columns=list(range(batch.width - len(batch.columns), batch.width)))
            for point, activation in self._read(batch, points).items():
                sums[point] = sums.get(point, 0) + at_the_end.widen(at_least_float32(activation).sum(dim=0), 0)
        counts = self.reference.real.int().sort(dim=1).values.sum(dim=0).clamp(min=1)
        return {point: total / counts[:, None, None] for point, total in sums.items()}
