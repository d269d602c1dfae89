"""Interventions along directions: steering (Turner et al., 2023) and subspace patching (Geiger et al., 2024)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Integer
from torch import Generator, Tensor

from probes.backends.choice import choose_backend
from probes.backends.hooks.shifting import activation_shape
from probes.core.averaging import Measured, average
from probes.core.checks import MOST_CONTROLS, Model, ProbeError, check_count, checked_generator, describe, holds
from probes.core.contrast import Contrast, Shifts, Sides, Sweep
from probes.core.metrics import Function, Metric
from probes.core.modes import probe
from probes.core.moments import at_least_float32
from probes.core.prompts import Batch, Mask, Positions, Prompts
from probes.core.result import Result

Change = Float[Tensor, "n position width"]


@probe
def steer(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    hook: str,
    direction: Tensor | Mapping[Any, Tensor],
    strengths: Iterable[float | int] | float | int | Tensor = (0, 1, 2),
    positions: Positions = "measured",
    *,
    random_controls: int = 0,
    generator: Generator | None = None,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    method: str = "auto",
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """Steering: the metric with ``strength * direction`` added to one activation. The direction is not normalised.

    Args:
        hook: A hook's name, such as ``blocks.3.hook_resid_pre``, with an activation for each position.
        direction: A tensor in the shape of one position's activation, such as ``[d_model]``. Several, which are tried
            one at a time, come as ``[direction, d_model]`` or in a dictionary by name.
        strengths: The multiples to add.
        positions: A list of positions, in which -1 is the last real token; a mask; a task's roles; or ``None`` for
            all. By default, those that are measured: a prompt's last token, or ``at``.
        random_controls: The number of random directions of the same norm that each direction's control is a mean of,
            up to 1,000.

    Returns:
        A `Result` with the axes direction and strength, and the baseline ``intact``. Directions are numbered from 0 or
        have their names. The controls follow them, as ``random``, or with several directions as ``random NAME``. A
        control's interval is over episodes, for the directions that were drawn.

    Examples:
        >>> direction = model.W_U[:, 12_000]
        >>> hook = "blocks.1.hook_resid_pre"
        >>> probes.steer(model, episodes.tokens, episodes.answers, hook, direction, [0, 4], random_controls=3).axes
        {'direction': [0, 'random'], 'strength': [0, 4]}
    """
    prompts = Prompts(model, tokens, attention_mask)
    measure = Metric.over(prompts, metric, answers, at)
    where = _checked_positions(prompts, positions, measure)
    shape = activation_shape(model, hook, prompts.specimen())
    sizes = checked_strengths(strengths)
    if (
        isinstance(direction, Tensor)
        and not _fits(direction, shape)
        and direction.ndim > 1
        and _fits(direction[:1].sum(0), shape)
    ):
        direction = dict(enumerate(direction))
    given = {name: _checked_direction(each, hook, shape) for name, each in _by_name(direction, "direction").items()}
    draws = _draws(len(given), random_controls, (math.prod(shape),), generator)
    vectors = [
        *given.values(),
        *(F.normalize(x, dim=0) * v.norm().cpu() for v, row in zip(given.values(), draws, strict=True) for x in row),
    ]
    vectors = [vector.to(where.device) for vector in vectors]

    def changes(at: Bool[Tensor, "n position"], _: Change) -> Iterator[Change]:
        return (at[..., None] * (size * vector) for vector in vectors for size in sizes)

    backend = choose_backend(prompts, method, hook=hook)

    def steered(batch: Batch) -> Measured:
        bound = measure.of(batch)
        shifts = Shifts(len(vectors) * len(sizes), partial(changes, batch.of(where)))
        values, base, _ = backend.shift(Sides(batch.tokens, batch.tokens, bound, bound, False), hook, shifts)
        return _controls_averaged(values.view(len(vectors), len(sizes), -1), len(given)), {"intact": base}

    axes = {"direction": _labels(given, random_controls), "strength": sizes}
    result = average(prompts, steered, measure.quantity, axes, batch_size=batch_size, keep_episodes=keep_episodes)
    return measure.bounded(result)


@probe
def patch_subspace(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    hook: str,
    basis: Tensor | Mapping[Any, Tensor],
    positions: Positions = "measured",
    *,
    random_controls: int = 0,
    generator: Generator | None = None,
    direction: str = "denoise",
    metric: str | Function = "logit_diff",
    at: Positions = None,
    normalize: bool = False,
    method: str = "auto",
    batch_size: int | None = None,
    attention_mask: Mask = None,
    corrupt_answers: Integer[Tensor, "episode ..."] | None = None,
    keep_episodes: bool = False,
) -> Result:
    """Subspace patching: the metric with the part of one activation that lies in a subspace taken from the other run.

    TransformerLens's ``fit_das`` learns such a subspace, by distributed alignment search.

    Args:
        hook: A hook's name, such as ``blocks.3.hook_resid_pre``, with an activation for each position.
        basis: ``[d_model, rank]``, whose columns span the subspace. They need not be orthonormal. One vector will do,
            and a dictionary holds several subspaces by name. Where a hook has heads, they lie end to end.
        positions: A list of positions, in which -1 is the last real token; a mask; a task's roles; or ``None`` for
            all. By default, those that are measured: a prompt's last token, or ``at``.
        random_controls: The number of random subspaces of the same rank that each subspace's control is a mean of, up
            to 1,000. A control's patch is scaled to move each activation just as far.
        direction: ``denoise`` puts the clean run's part into the corrupt run, and ``noise`` does the reverse.

    Returns:
        A `Result` with the axis subspace, labelled as the directions of `steer` are. Its baselines are ``clean`` and
        ``corrupt``.

    Examples:
        >>> whole = torch.eye(64)
        >>> result = probes.patch_subspace(model, *pairs.arguments, "blocks.1.hook_resid_post", whole, normalize=True)
        >>> round(float(result.values), 3)
        1.0
    """
    if isinstance(direction, Tensor):
        raise ProbeError("direction is 'denoise' or 'noise' here, as in patch_activations: give a vector as basis.")
    task = Contrast(
        model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, corrupt_answers, direction, at=at
    )
    prompts = task.prompts
    where = task.positions(_checked_positions(prompts, positions, task.metric))
    width = math.prod(activation_shape(model, hook, prompts.specimen()))
    given = {name: _orthonormal(each, hook, width) for name, each in _by_name(basis, "basis").items()}
    draws = _draws(len(given), random_controls, (width, max(each.shape[1] for each in given.values())), generator)
    bases = [each.to(where.device) for each in given.values()]
    controls = [
        [torch.linalg.qr(x[:, : own.shape[1]])[0].to(own) for x in row] for own, row in zip(bases, draws, strict=True)
    ]

    def changes(at: Bool[Tensor, "n position"], difference: Change) -> Iterator[Change]:
        difference = at_least_float32(difference) * at[..., None]
        yield from (_within(own, difference) for own in bases)
        for own, row in zip(bases, controls, strict=True):
            length = (difference @ own.to(difference)).norm(dim=-1, keepdim=True)
            yield from (F.normalize(_within(control, difference), dim=-1) * length for control in row)

    backend = choose_backend(prompts, method, hook=hook)

    def patched(batch: Batch, sides: Sides) -> Sweep:
        shifts = Shifts(len(bases) * (1 + random_controls), partial(changes, sides.from_clean(batch.of(where))))
        values, base, source = backend.shift(sides, hook, shifts)
        return _controls_averaged(values, len(given)), base, source

    return task.average(patched, {"subspace": _labels(given, random_controls)}, normalize, batch_size, keep_episodes)


def _checked_positions(prompts: Prompts, positions: Positions, metric: Metric) -> Bool[Tensor, "episode position"]:
    if isinstance(positions, str) and positions == "measured":
        return prompts.positions(-1) if metric.at is None or prompts.layout else metric.at
    return prompts.positions(positions)


def _within(basis: Float[Tensor, "width rank"], x: Change) -> Change:
    return x @ basis.to(x) @ basis.T.to(x)


def _by_name(given: Any, noun: str) -> dict[Any, Tensor]:
    named = dict(given) if isinstance(given, Mapping) else {0: given}
    for each in named.values() or [given]:
        if not (isinstance(each, Tensor) and each.is_floating_point() and each.numel()):
            raise ProbeError(f"A {noun} must be a tensor of floats, or a dictionary of them, not {describe(each)}.")
        if not holds(each.isfinite()):
            raise ProbeError(f"A {noun} holds NaN or infinity: make it finite.")
    return {name: at_least_float32(each.detach()) for name, each in named.items()}


def _fits(direction: Tensor, shape: tuple[int, ...]) -> bool:
    return tuple(direction.shape) in (shape, (math.prod(shape),))


def _checked_direction(direction: Tensor, hook: str, shape: tuple[int, ...]) -> Float[Tensor, " width"]:
    if not _fits(direction, shape):
        raise ProbeError(
            f"A direction of shape {list(direction.shape)} does not fit {hook}: give {list(shape)}, or several along a "
            "first axis."
        )
    return direction.flatten()


def checked_strengths(strengths: Any) -> list[float | int]:
    strengths = strengths.tolist() if hasattr(strengths, "tolist") else strengths
    given = list(strengths) if isinstance(strengths, Iterable) else [strengths]
    if not given or not all(isinstance(each, Real) and math.isfinite(each) for each in given):
        raise ProbeError(f"The strengths {given!r:.60} are not finite numbers: give some, such as [0, 1, 2].")
    return list(dict.fromkeys(each.item() if hasattr(each, "item") else each for each in given))


def _orthonormal(basis: Tensor, hook: str, width: int) -> Float[Tensor, "width rank"]:
    """Of the columns' span. A short column counts as much as a long one."""
    basis = basis[:, None] if basis.ndim == 1 else basis
    if basis.ndim != 2 or len(basis) != width:
        raise ProbeError(
            f"A basis of shape {list(basis.shape)} does not fit {hook}: give [{width}, rank], with a column for each "
            "direction."
        )
    columns, sizes, _ = torch.linalg.svd(F.normalize(basis.cpu().double(), dim=0, eps=1e-300), full_matrices=False)
    if not sizes[0]:
        raise ProbeError("A basis is all zero, so it spans nothing: give at least one direction.")
    return columns[:, sizes > 1e-5 * sizes[0]].to(basis.dtype)


def _draws(
    given: int, each: int, shape: tuple[int, ...], generator: Generator | None
) -> Float[Tensor, "given each ..."]:
    check_count("random_controls", each, 0, MOST_CONTROLS)
    # Not seed 0, whose first draw is likely to be the user's own direction.
    generator = checked_generator(generator, seed=86_028_121)
    return torch.randn(given, each, *shape, generator=generator, device=generator.device).cpu()


def _labels(given: Mapping[Any, Tensor], controls: int) -> list[Any]:
    names = [] if not controls else ["random"] if len(given) == 1 else [f"random {name}" for name in given]
    if taken := given.keys() & set(names):
        raise ProbeError(f"The name {min(taken)!r} is that of a control: give yours another.")
    return [*given, *names]


def _controls_averaged(values: Float[Tensor, "run ..."], given: int) -> Float[Tensor, "label ..."]:
    """The given runs come first, and then each one's controls."""
    if len(values) == given:
        return values
    return torch.cat([values[:given], values[given:].unflatten(0, (given, -1)).mean(dim=1)])
