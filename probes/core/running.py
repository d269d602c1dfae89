"""Running any model through its hooks, a batch of episodes at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, holds
from probes.core.prompts import Mask, checked_mask

Edit = tuple[str, Callable[[Tensor], Tensor | None]]
Edits = Iterable[Edit]


def is_bridge(model: Model) -> bool:
    """Whether it is TransformerLens's wrapper of a Hugging Face model, or a part of one."""
    return hasattr(model, "original_model") or hasattr(model, "original_component")


def has_hooks(model: Model) -> bool:
    """Forward or backward."""
    # A bridge is wired together with forward hooks of its own, so there only the hook points' count.
    forward = model.hook_dict.values() if hasattr(model, "original_model") else model.modules()
    backward = any(module._backward_hooks or module._backward_pre_hooks for module in model.modules())
    return backward or any(module._forward_hooks or module._forward_pre_hooks for module in forward)


def has_added_hooks(model: Model) -> bool:
    """Forward hooks that a user put on a bridge's hook points. Some bridges come with hooks of their own there."""
    points = set(model.hook_dict.values())
    built_in = sum(
        str(getattr(handle.user_hook, "__module__", "")).startswith("transformer_lens.model_bridge")
        for point in points
        for handle in point.fwd_hooks
    )
    return sum(len(point._forward_hooks) + len(point._forward_pre_hooks) for point in points) > built_in


def last_logits(
    model: Model, tokens: Int[Tensor, "n position"], edits: Edits = (), *, attention_mask: Mask = None
) -> Float[Tensor, "n output"]:
    """Runs the model on one batch, with edits at its hooks.

    Args:
        model: A model with TransformerLens's names, in evaluation mode.
        tokens: The prompts, ``[episode, position]``.
        edits: Pairs of a hook's name and a function from its activation to a replacement, or to ``None``. Each must
            run, and sees the batch whole, with its padding.
        attention_mask: 1 for a real token and 0 for padding, on either side.

    Returns:
        The logits at each episode's last real token, ``[episode, output]``.

    Examples:
        >>> probes.last_logits(model, episodes.tokens, [("blocks.1.attn.hook_z", torch.zeros_like)]).shape
        torch.Size([16, 12984])
    """
    return run(model, tokens, edits, checked_mask(model, tokens, attention_mask))


def record(
    model: Model,
    tokens: Int[Tensor, "n position"],
    names: Iterable[str],
    edits: Edits = (),
    *,
    attention_mask: Mask = None,
) -> tuple[Float[Tensor, "n output"], dict[str, Tensor]]:
    """Runs the model on one batch, as `last_logits` does, and keeps some activations.

    Args:
        model: A model with TransformerLens's names, in evaluation mode.
        tokens: The prompts, ``[episode, position]``.
        names: The hooks whose activations to keep.
        edits: Pairs of a hook's name and a function from its activation to a replacement, or to ``None``. Each must
            run, and sees the batch whole, with its padding.
        attention_mask: 1 for a real token and 0 for padding, on either side.

    Returns:
        The logits ``[episode, output]``, and the activations by name, after any edit.

    Examples:
        >>> logits, cache = probes.record(model, episodes.tokens, ["blocks.1.attn.hook_pattern"])
        >>> cache["blocks.1.attn.hook_pattern"].shape
        torch.Size([16, 8, 17, 17])
    """
    return watch(
        model, tokens, [names] if isinstance(names, str) else names, edits, checked_mask(model, tokens, attention_mask)
    )


def run(
    model: Model,
    tokens: Int[Tensor, "n position"],
    edits: Edits = (),
    real: Bool[Tensor, "n position"] | None = None,
    late_edits: Edits = (),
    at: Bool[Tensor, "n position"] | None = None,
) -> Float[Tensor, "row output"]:
    """`last_logits` for tokens that have been checked, or the logits wherever ``at`` is true.

    At a hook point, ``late_edits`` follow its backward hooks.
    """
    edits, late_edits, ran, known = list(edits), list(late_edits), set(), model.hook_dict

    def as_hook(name: str, edit: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
        if name not in known:
            raise ProbeError(f"This model has no {name}: choose another site.")

        def hook(activation: Tensor, hook: object) -> Tensor | None:
            ran.add(name)
            return edit(activation)

        return hook

    options, touched = {}, {name for name, _ in (*edits, *late_edits)}
    if real is None and (cut := _where_to_cut(model, touched)) in known:
        # The output layer can cost more than all the blocks, and only some positions are wanted.
        columns = slice(-1, None) if at is None else at.any(dim=0)
        late_edits.append((cut, lambda stream: stream[:, columns]))
        at = None if at is None else at[:, columns]
    elif real is not None and (is_bridge(model) or not holds(real[:, :-1] >= real[:, 1:])):
        # Under a causal mask, padding on the right needs none. A bridge's attention may run both ways.
        options["attention_mask"] = real.long()
    with _backward_hooks_as_edits(known, [name for name, _ in (*edits, *late_edits)]) as backward:
        hooks = [(name, as_hook(name, edit)) for name, edit in (*edits, *backward, *late_edits)]
        logits = model.run_with_hooks(tokens, fwd_hooks=hooks, **options)
    if silent := touched - ran:
        raise ProbeError(f"This model never calls {min(silent)}: choose another site.")
    if at is not None:
        return logits.flatten(0, 1) if holds(at) else logits[at]
    return logits[:, -1] if real is None else logits[range(len(logits)), real.cumsum(dim=1).argmax(dim=1)]


@contextmanager
def _backward_hooks_as_edits(points: Mapping[str, Any], names: list[str]) -> Iterator[list[Edit]]:
    """Moves these points' backward hooks onto their activations.

    A module's backward hook replaces the gradient of its input by one made from its output's. That would miss an edit
    which writes another tensor there, and drop the gradient of one which reads it.
    """
    hooked = {points[name]: name for name in names if name in points and points[name]._backward_hooks}
    taken = {point: point._backward_hooks for point in hooked}

    def on_gradient(point: Any, gradient: Tensor) -> Tensor:
        for hook in taken[point].values():
            if (changed := hook(point, (gradient,), (gradient,))) is not None:
                gradient = changed[0].reshape_as(gradient)
        return gradient

    def attach(point: Any, activation: Tensor) -> Tensor:
        if (activation := activation.clone()).requires_grad:
            activation.register_hook(partial(on_gradient, point))
        return activation

    try:
        for point in hooked:
            point._backward_hooks = {}
        yield [(name, partial(attach, point)) for point, name in hooked.items()]
    finally:
        for point, hooks in taken.items():
            point._backward_hooks = hooks


def _where_to_cut(model: Model, touched: set[str]) -> str:
    """The hook after which nothing looks at earlier positions, if there is one."""
    if any(has_hooks(part) for name in ("ln_final", "unembed") if (part := getattr(model, name, None)) is not None):
        return ""
    last = model.cfg.n_layers - 1
    if not is_bridge(model):
        return f"blocks.{last}.hook_resid_post"
    return "" if any("unembed" in name for name in touched) else "unembed.hook_in"


def watch(
    model: Model,
    tokens: Int[Tensor, "n position"],
    names: Iterable[str],
    edits: Edits = (),
    real: Bool[Tensor, "n position"] | None = None,
    at: Bool[Tensor, "n position"] | None = None,
) -> tuple[Float[Tensor, "row output"], dict[str, Tensor]]:
    """`record` for tokens that have been checked."""
    cache: dict[str, Tensor] = {}

    def keep(name: str) -> Callable[[Tensor], None]:
        return lambda activation: cache.__setitem__(name, activation)

    return run(model, tokens, edits, real, [(name, keep(name)) for name in names], at), cache


class _Reached(Exception):
    pass


def first_stream(model: Model, tokens: Int[Tensor, "n position"]) -> Float[Tensor, "n position d_model"]:
    """What enters the first block, without running the blocks."""
    found = []

    def stop(stream: Tensor, hook: object) -> None:
        found.append(stream)
        raise _Reached

    with suppress(_Reached):
        model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.hook_resid_pre", stop)])
    return found[0]
