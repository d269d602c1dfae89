"""The properties and methods of HookedTransformer that TransformerLens's tools and its users call."""

import warnings
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import ActivationCache, FactoredMatrix, HookedRootModule

from mechicl.errors import MechiclError
from mechicl.model.base import EpisodeModel
from mechicl.model.embedding import PosEmbed
from mechicl.model.layers import LayerNorm, Unembed

_HOOK_FLAGS = {
    "hook_result": "use_attn_result",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("hook_q_input", "hook_k_input", "hook_v_input"), "use_split_qkv_input"),
}


def _weight(path: str) -> Any:
    return property(attrgetter(path))


def _stacked(path: str) -> Any:
    return property(lambda self: torch.stack([attrgetter(path)(block) for block in self.blocks]))


class LensSurface(HookedRootModule, EpisodeModel):
    pos_embed: PosEmbed
    blocks: nn.ModuleList
    ln_final: LayerNorm
    unembed: Unembed

    W_E, W_pos, W_U, b_U = map(_weight, ("embed.W_E", "pos_embed.W_pos", "unembed.W_U", "unembed.b_U"))
    W_Q, W_K, W_V, W_O = map(_stacked, ("attn.W_Q", "attn.W_K", "attn.W_V", "attn.W_O"))
    b_Q, b_K, b_V, b_O = map(_stacked, ("attn.b_Q", "attn.b_K", "attn.b_V", "attn.b_O"))
    W_in, b_in, W_out, b_out = map(_stacked, ("mlp.W_in", "mlp.b_in", "mlp.W_out", "mlp.b_out"))

    @property
    def W_E_pos(self) -> Float[Tensor, "label_and_position d_model"]:
        return torch.cat([self.W_E, self.W_pos])

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    def all_head_labels(self) -> list[str]:
        return [f"L{layer}H{head}" for layer in range(self.cfg.n_layers) for head in range(self.cfg.n_heads)]

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        self.cfg.use_attn_result = use_attn_result

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        self.cfg.use_split_qkv_input = use_split_qkv_input

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        self.cfg.use_hook_mlp_in = use_hook_mlp_in

    def run_with_cache(
        self, *args: Any, return_cache_object: bool = True, remove_batch_dim: bool = False, **kwargs: Any
    ) -> tuple[Any, Any]:
        out, cache = super().run_with_cache(*args, remove_batch_dim=remove_batch_dim, **kwargs)
        return out, ActivationCache(cache, self, has_batch_dim=not remove_batch_dim) if return_cache_object else cache

    def run_with_hooks(self, *args: Any, **kwargs: Any) -> Any:
        for name, _ in kwargs.get("fwd_hooks", ()):
            self._require_live(name)
        return super().run_with_hooks(*args, **kwargs)

    def hooks(self, fwd_hooks: Any = (), *args: Any, **kwargs: Any) -> Any:
        """Warns where the others refuse, as TransformerLens's tools may attach a hook to every name."""
        for name, _ in fwd_hooks:
            if message := self._dormancy(name):
                warnings.warn(message, stacklevel=2)
        return super().hooks(fwd_hooks, *args, **kwargs)

    def get_caching_hooks(self, *args: Any, **kwargs: Any) -> Any:
        cache, forward, backward = super().get_caching_hooks(*args, **kwargs)
        return cache, [(name, hook) for name, hook in forward if not self._dormancy(name)], backward

    def add_hook(self, name: Any, *args: Any, **kwargs: Any) -> None:
        self._require_live(name)
        super().add_hook(name, *args, **kwargs)

    def tokens_to_residual_directions(
        self, tokens: int | str | Int[Tensor, "*shape"]
    ) -> Float[Tensor, "*shape d_model"]:
        """The direction that each label's logit reads from the normalised stream, with the final LayerNorm's gain."""
        labels = torch.as_tensor(self.to_single_token(tokens) if isinstance(tokens, str) else tokens)
        if not ((labels >= 0) & (labels < self.cfg.d_vocab)).all():
            raise MechiclError(f"Only labels have logits: give tokens from 0 to {self.cfg.d_vocab - 1}.")
        return self.W_U.T[labels] * self.ln_final.w

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases that precede ``layer``, or that precede its MLP."""
        bias = self.b_O[: layer + mlp_input].sum(dim=0)
        return bias + self.b_out[:layer].sum(dim=0) if include_mlp_biases else bias

    def _dormancy(self, name: object) -> str | None:
        flag = _HOOK_FLAGS.get(name.rpartition(".")[2]) if isinstance(name, str) else None
        dormant = flag and not getattr(self.cfg, flag)
        return f"A hook on {name} would never run: call model.set_{flag}(True) first." if dormant else None

    def _require_live(self, name: object) -> None:
        if message := self._dormancy(name):
            raise MechiclError(message)
