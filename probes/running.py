"""Running any model through its hooks, a batch of episodes at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm
from transformer_lens import HookedRootModule

from probes.checks import Model, ProbeError, check_count

Edits = Iterable[tuple[str, Callable[[Tensor], Tensor | None]]]

_ROWS_PER_BATCH = 1200


def batches(tokens: Int[Tensor, "episode position"], batch_size: int | None) -> list[slice]:
    """By default about 1,200 tokens on a CPU, which stay in its cache, and 16 times that elsewhere."""
    if batch_size is None:
        batch_size = max(1, _ROWS_PER_BATCH * (1 if tokens.is_cpu else 16) // tokens.shape[1])
    check_count("batch_size", batch_size)
    return [slice(start, start + batch_size) for start in range(0, len(tokens), batch_size)]


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], Any]]:
    """A bar on standard error that appears only once the work has taken three seconds."""
    with tqdm(total=total, desc=description, delay=3, mininterval=0.5, leave=False) as bar:
        yield bar.update


def has_hooks(model: Model) -> bool:
    # A bridge is wired together with hooks of its own, so there only the hook points count.
    modules = model.hook_dict.values() if hasattr(model, "original_model") else model.modules()
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def last_logits(model: Model, tokens: Int[Tensor, "n position"], edits: Edits = ()) -> Float[Tensor, "n output"]:
    """The logits at the last position, for one batch, with the edits in place.

    An edit is a hook's name and a function from its activation to a replacement, or to ``None``. Each must run.
    """
    edits, ran = list(edits), set()

    def as_hook(name: str, edit: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
        if name not in model.hook_dict:
            raise ProbeError(f"This model has no {name}: choose another site.")

        def hook(activation: Tensor, hook: object) -> Tensor | None:
            ran.add(name)
            return edit(activation)

        return hook

    hooks = [(name, as_hook(name, edit)) for name, edit in edits]
    final = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
    if isinstance(model, HookedRootModule) and final in model.hook_dict and not _readout_is_hooked(model):
        # The output layer can cost more than all the blocks, and only its last position is wanted.
        hooks.append((final, lambda stream, hook: stream[:, -1:]))
    logits = model.run_with_hooks(tokens, fwd_hooks=hooks)
    if silent := {name for name, _ in edits} - ran:
        raise ProbeError(f"This model never calls {min(silent)}: choose another site.")
    return logits[:, -1]


def _readout_is_hooked(model: Model) -> bool:
    return any(has_hooks(part) for name in ("ln_final", "unembed") if (part := getattr(model, name, None)) is not None)


def record(
    model: Model, tokens: Int[Tensor, "n position"], names: Iterable[str], edits: Edits = ()
) -> tuple[Float[Tensor, "n output"], dict[str, Tensor]]:
    """`last_logits`, and the activations at the hooks that ``names`` lists."""
    cache: dict[str, Tensor] = {}

    def keep(name: str) -> Callable[[Tensor], None]:
        return lambda activation: cache.__setitem__(name, activation)

    return last_logits(model, tokens, [*edits, *((name, keep(name)) for name in names)]), cache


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
