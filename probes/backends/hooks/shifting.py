"""Adding changes to one activation, with one run of the model for each."""

import re
from collections.abc import Iterable
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.backends.hooks.activation_patching import require_patchable
from probes.core.checks import Model, ProbeError, holds
from probes.core.contrast import Shifts, Sides, Sweep
from probes.core.progress import counted
from probes.core.running import run, watch
from probes.core.sites import site_of
from probes.core.structure import is_bridge, without_hooks
from probes.core.task_layout import moved


def shift(model: Model, sides: Sides, hook: str, shifts: Shifts) -> Sweep:
    require_writable(model, [hook], sides.base)
    base_logits, old = source_logits, new = watch(model, sides.base, [hook], at=sides.at)
    if sides.source is not sides.base:
        source_logits, new = watch(model, sides.source, [hook], at=sides.source_at)
    if sides.partners is not None:
        new = {hook: moved(new[hook], sides.partners, old[hook])}
    metric, other = sides.metrics(lambda: base_logits, lambda: source_logits)
    values = []
    for change in counted(shifts.make((new[hook] - old[hook]).flatten(2)), "This batch", shifts.size, nested=True):
        values.append(metric(run(model, sides.base, [(hook, partial(_add, change))], at=sides.at)))
    return torch.stack(values), metric(base_logits), other(source_logits)


def require_writable(model: Model, hooks: Iterable[str], tokens: Int[Tensor, "n position"]) -> None:
    """A bridge may have a hook that only watches. Of hooks that differ only in their layer, one is tried."""
    if is_bridge(model):
        for hook in {re.sub(r"\d+", "", hook): hook for hook in hooks}.values():
            _require_writable(model, hook, tokens)


def _require_writable(model: Model, hook: str, tokens: Int[Tensor, "n position"]) -> None:
    """The trial's other run differs in every token, so that a write which is lost cannot pass unseen."""
    if place := site_of(hook):
        require_patchable(model, *place, tokens, *watch(model, (tokens + 1) % model.cfg.d_vocab, [hook]))
    elif holds(run(model, tokens, [(hook, lambda x: x * torch.nan)]) == run(model, tokens)):
        raise ProbeError(f"On this model, what is written to {hook} changes nothing: use another hook.")


def _add(change: Float[Tensor, "n position width"], activation: Tensor) -> Tensor:
    return activation + change.reshape(activation.shape).to(activation)


def activation_shape(model: Model, hook: object, tokens: Int[Tensor, "n position"]) -> tuple[int, ...]:
    """Of one position's activation. Refuses a hook that has none."""
    if not isinstance(hook, str) or hook not in model.hook_dict:
        raise ProbeError(f"This model has no hook {hook!r}: give a name such as 'blocks.0.hook_resid_post'.")
    with without_hooks(model):
        activation = watch(model, tokens, [hook])[1][hook]
    if (
        hook.endswith(("hook_pattern", "hook_attn_scores"))
        or activation.shape[:2] != tokens.shape
        or activation.ndim < 3
    ):
        raise ProbeError(
            f"{hook} does not hold a vector for each position: use a hook of the stream, z or the neurons."
        )
    return tuple(activation.shape[2:])
