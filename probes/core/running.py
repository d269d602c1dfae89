"""Running any model through its hooks, a batch of episodes at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, holds
from probes.core.structure import (
    has_global_hooks,
    has_hooks,
    is_altered,
    is_bridge,
    is_foreign,
    is_hook_point,
    is_hooked,
    nothing_skipped,
)

Edit = tuple[str, Callable[[Tensor], Tensor | None]]
Edits = Iterable[Edit]

_EARLY = ("blocks.", "hook_embed", "hook_pos_embed")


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
    edits = list(edits)
    late_edits = list(late_edits)
    known = model.hook_dict
    ran = set()

    def as_hook(name: str, edit: Callable[[Tensor], Tensor | None]) -> tuple[str, Callable[..., Tensor | None]]:
        point, edit = _beside_autoencoder(known, name, edit)
        if point not in known:
            raise ProbeError(f"This model has no {name}: choose another site.")

        def hook(activation: Tensor, hook: object) -> Tensor | None:
            ran.add(name)
            return edit(activation)

        return point, hook

    options = {}
    touched = {name for name, _ in (*edits, *late_edits)}
    if real is None and (cut := _where_to_cut(model, touched)) in known:
        # The output layer can cost more than all the blocks, and only some positions are wanted.
        columns = slice(-1, None) if at is None else at.any(dim=0)
        late_edits.append((cut, lambda stream: stream[:, columns]))
        at = None if at is None else at[:, columns]
    elif real is not None and (is_bridge(model) or not holds(real[:, :-1] >= real[:, 1:])):
        # Under a causal mask, padding on the right needs none. A bridge's attention may run both ways.
        options["attention_mask"] = real.long()
    with nothing_skipped(model), _backward_hooks_as_edits(known, [name for name, _ in edits + late_edits]) as backward:
        hooks = [as_hook(name, edit) for name, edit in (*edits, *backward, *late_edits)]
        logits = model.run_with_hooks(tokens, fwd_hooks=hooks, **options)
    if silent := touched - ran:
        raise ProbeError(f"This model never calls {min(silent)}: choose another site.")
    if at is not None:
        return logits.flatten(0, 1) if holds(at) else logits[at]
    return logits[:, -1] if real is None else logits[range(len(logits)), real.cumsum(dim=1).argmax(dim=1)]


def _beside_autoencoder(points: Mapping[str, Any], name: str, edit: Callable[[Tensor], Tensor | None]) -> Edit:
    """sae-lens puts its autoencoder in a hook point's place. What the model goes on with is then that one's output."""
    replaced = points.get(name)
    output = f"{getattr(replaced, 'name', name)}.hook_sae_output"
    if output not in points:
        return name, edit
    if (conversion := getattr(replaced, "hook_conversion", None)) is None:
        return output, edit

    def by_head(flat: Tensor) -> Tensor | None:
        edited = edit(conversion.convert(flat))
        return None if edited is None else edited.reshape_as(flat)

    return output, by_head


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
    last = model.cfg.n_layers - 1
    original: Any = getattr(model, "original_model", model)
    outer = [model, original, *original.children(), model.blocks[last]]
    later = [part for name in ("ln_final", "unembed") if (part := getattr(model, name, None)) is not None]
    if has_global_hooks() or any(is_hooked(part) for part in outer if not is_hook_point(part)):
        return ""
    if any(has_hooks(part) or is_foreign(part, model) for part in later):
        return ""
    if is_bridge(model):
        return "" if any("unembed" in name for name in touched) else "unembed.hook_in"
    return f"blocks.{last}.hook_resid_post" if all(name.startswith(_EARLY) for name in touched) else ""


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


def watch_until(
    model: Model, tokens: Int[Tensor, "n position"], names: Iterable[str], last: str, edits: Edits = ()
) -> dict[str, Tensor]:
    """Activations up to the ``last`` one, which is among them. The run goes no further."""
    cache: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor) -> None:
        cache[name] = activation
        if name == last:
            raise _Reached

    names = [*dict.fromkeys(name for name in names if name != last), last]
    if is_bridge(model) and is_altered(model):
        # Only a whole run shows that the bridge skips nothing.
        return watch(model, tokens, names, edits)[1]
    with suppress(_Reached):
        run(model, tokens, edits, late_edits=[(name, partial(keep, name)) for name in names])
    if silent := set(names) - cache.keys():
        raise ProbeError(f"This model never calls {min(silent)}: choose another site.")
    return cache


def first_stream(model: Model, tokens: Int[Tensor, "n position"]) -> Float[Tensor, "n position d_model"]:
    """What enters the first block, without running the blocks."""
    name = "blocks.0.hook_resid_pre"
    return watch_until(model, tokens, [], name)[name]
