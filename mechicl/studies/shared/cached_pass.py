"""Running the query again on the context's stored keys and values, at a fraction of the arithmetic."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.model.hooked import HookedModel
from probes import record


class CachedPass:
    """One forward pass, with its ``logits`` at the query and the named activations in ``cache``."""

    def __init__(self, model: HookedModel, tokens: Int[Tensor, "n position"], names: Iterable[str] = ()) -> None:
        self.model = model
        self.tokens = tokens
        self._kept = [f"blocks.{layer}.attn.hook_{part}" for layer in range(model.cfg.n_layers) for part in "kv"]
        self.logits, self.cache = record(model, tokens, [*names, *self._kept])

    @contextmanager
    def query_again(self) -> Iterator[Int[Tensor, "n pos"]]:
        """Yields the tokens to run, for edits that leave the context alone.

        Hooks and clamps may expect every position, so a model with any runs whole. That is also the reference.
        """
        if self.model.list_hooks() or self.model.config.clamp:
            yield self.tokens
            return

        def after_the_context(query: Tensor, hook: Any) -> Tensor:
            return torch.cat([self.cache[hook.name][:, :-1], query], dim=1)

        position = "hook_pos_embed", lambda x, hook: self.model.W_pos[-1].expand_as(x)
        with self.model.hooks([position, *((name, after_the_context) for name in self._kept)]):
            yield self.tokens[:, -1:]
