"""Causal scrubbing (Chan et al., Redwood Research, 2022): making the swaps that a hypothesis calls harmless."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Int, Integer
from torch import Generator, Tensor

from probes.backends.choice import choose_backend
from probes.core.checks import Model, ProbeError, checked_generator, describe
from probes.core.donors import Cells, Exchange, Gift, draw_donors
from probes.core.metrics import Function, Metric
from probes.core.modes import probe
from probes.core.moments import Mean, NoGap
from probes.core.prompts import Mask, Positions, Prompts
from probes.core.replacing import Point, by_point
from probes.core.result import Axes, Result
from probes.core.sites import Component, parse_activations


@probe
def scrub(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    hypothesis: Mapping[Any, Any],
    *,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    normalize: bool = False,
    generator: Generator | None = None,
    method: str = "auto",
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """Causal scrubbing: the metric with activations swapped between all that a hypothesis calls interchangeable.

    Each named activation is replaced by that of a **donor**: another episode, or a position of one, that has an equal
    key. If the activation matters only through its key, the metric stays as it was. In the control, any other episode
    may be the donor, at the same position. All the equivalences hold at once, and a donor's own activation comes from
    its scrubbed run, so a late swap cannot hide an early one.

    Args:
        hypothesis: Keys by activation. Name a head (``L0H3``), its query, key or value (``L5H6.k``), an MLP
            (``L2MLP``), a neuron (``L2N17``) or the ``embedding``. Each name draws its own donors, and the names in a
            tuple share theirs. Keys are integers. With ``[episode]``, one donor gives all positions. With
            ``[episode, position]``, each position draws its own, from any position with an equal key. A negative key
            leaves the activation as it is.
        normalize: Whether to scale the metric so that 0 is the control, and 1 the intact run.

    Returns:
        A `Result` with the axis run: ``intact``, ``scrubbed`` and ``control``. The baseline ``recovered`` is the share
        of the way from the control to the intact run that the scrubbed run goes, and ``recovered_low`` and
        ``recovered_high`` are its interval. They are NaN if the control does as well as the intact run: the test could
        not have failed. Intervals are over episodes, for the donors that were drawn.

    Examples:
        >>> donors = mechicl.sample_donors(model, "icl", 64, label_ranks=(800, 1200))
        >>> heads = tuple(f"L1H{head}" for head in range(8))
        >>> result = probes.scrub(model, donors.tokens, donors.answers, {heads: mechicl.donor_keys(donors, "answer")})
        >>> result.axes, bool(result.baselines["recovered"] > 0.5)
        ({'run': ['intact', 'scrubbed', 'control']}, True)
    """
    prompts = Prompts(model, tokens, attention_mask)
    measure = Metric.checked(metric, model, answers, len(prompts), at=prompts.measured(at))
    runs = _exchanges(prompts, hypothesis, checked_generator(generator))
    values = choose_backend(prompts, method, "z").scrub(prompts.batches(batch_size), measure, runs)

    axes: Axes = {"run": ["intact", "scrubbed", "control"]}
    raw = Mean(prompts.order if keep_episodes else None)
    raw.add(values)
    above_control = Mean(prompts.order if keep_episodes else None)
    above_control.add(values - values[2], values[0] - values[2])
    shares = Result.exact("", axes, torch.full_like(raw.value, torch.nan))
    with suppress(*[] if normalize else [NoGap]):
        shares = above_control.ratio(f"share of the {measure.quantity} recovered", axes, "intact and control")
    result = shares if normalize else measure.bounded(raw.result(measure.quantity, axes))
    recovered = {"recovered": shares.values[1], "recovered_low": shares.low[1], "recovered_high": shares.high[1]}
    return replace(result, baselines=recovered)


def _exchanges(prompts: Prompts, hypothesis: Any, generator: Generator) -> list[Exchange]:
    """The scrubbed run's, and the control's."""
    if not isinstance(hypothesis, Mapping) or not hypothesis:
        raise ProbeError("A hypothesis is a dictionary of keys by activation: give one such as {'L0H3': keys}.")
    named: list[Component] = []
    gifts: dict[Point, list[list[Gift]]] = {}
    for names, keys in hypothesis.items():
        components = parse_activations(prompts.model, names if isinstance(names, tuple) else [names])
        if not components:
            raise ProbeError(f"{names!r} is empty, so its keys belong to nothing: name an activation, such as L0H3.")
        if len({*named, *components}) < len(named) + len(components):
            raise ProbeError(
                f"{names!r} repeats an activation of the hypothesis: name each once, with one set of keys."
            )
        named += components
        draws = [cells.to(prompts.tokens.device) for cells in _draw(prompts, str(names), keys, generator)]
        for point, units in by_point(components).items():
            gifts.setdefault(point, []).append([Gift(units, donors) for donors in draws])
    return [Exchange({point: [both[run] for both in gifts[point]] for point in by_point(named)}) for run in range(2)]


def _draw(prompts: Prompts, name: str, keys: Any, generator: Generator) -> list[Cells]:
    """The donors that the keys allow, and the control's."""
    real = prompts.real.cpu()
    keys = _checked_keys(name, keys, real)
    if keys.ndim == 2:
        marked = (keys >= 0) & real
        episodes, columns = marked.nonzero().T
        donors = _within(name, keys[marked], keys[marked], episodes, generator)
        control = draw_donors(columns, episodes, generator)
        # Where only one episode has a key in some column, its control comes from another column.
        control = control.where(control >= 0, draw_donors(torch.zeros_like(columns), episodes, generator))
        cells = episodes * prompts.width + columns
        return [torch.full_like(keys, -1).masked_scatter(marked, cells[drawn]) for drawn in (donors, control)]
    episodes = (keys >= 0).nonzero()[:, 0]
    paddings = real[episodes].unique(dim=0, return_inverse=True)[1]
    groups = torch.stack([keys[episodes], paddings]).unique(dim=1, return_inverse=True)[1]
    donors = _within(name, keys[episodes], groups, episodes, generator, padded=prompts.mask is not None)
    control = draw_donors(paddings, episodes, generator)
    cells = episodes[:, None] * prompts.width + torch.arange(prompts.width)
    return [torch.full(real.shape, -1).index_copy(0, episodes, cells[drawn]) for drawn in (donors, control)]


def _checked_keys(name: str, keys: Any, real: Bool[Tensor, "episode position"]) -> Int[Tensor, "episode ..."]:
    with suppress(TypeError, ValueError, RuntimeError):
        keys = torch.as_tensor(keys).cpu()
    if not isinstance(keys, Tensor) or keys.is_floating_point() or keys.shape not in (real.shape, real.shape[:1]):
        raise ProbeError(
            f"The keys of {name} are {describe(keys)}: give integers of shape [{len(real)}] or {list(real.shape)}."
        )
    if not ((keys.long().view(len(real), -1) >= 0) & real).any():
        raise ProbeError(f"All keys of {name} are negative, so nothing would be scrubbed there: give some from 0 up.")
    return keys.long()


def _within(
    name: str,
    keys: Int[Tensor, " member"],
    groups: Int[Tensor, " member"],
    episodes: Int[Tensor, " member"],
    generator: Generator,
    padded: bool = False,
) -> Int[Tensor, " member"]:
    donors = draw_donors(groups, episodes, generator)
    if (alone := donors < 0).any():
        others = len(groups[alone].unique()) - 1
        raise ProbeError(
            f"{name} has no donor for the key {int(keys[alone][0])}{f', nor for {others} more' if others else ''}: "
            f"only episode {int(episodes[alone][0])} has it{', of those that are padded alike' if padded else ''}. "
            "Give more episodes, or coarser keys."
        )
    return donors
