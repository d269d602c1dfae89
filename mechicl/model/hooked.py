"""The model that users hold: the encoder and the Transformer, with the members that TransformerLens's tools call."""

import warnings
from operator import attrgetter
from typing import Any, final

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import ActivationCache, FactoredMatrix

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import ModelConfig, Weights
from mechicl.model.episode_model import EpisodeModel
from mechicl.model.transformer import Transformer

_HOOK_FLAGS = {
    "hook_result": "use_attn_result",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("hook_q_input", "hook_k_input", "hook_v_input"), "use_split_qkv_input"),
}


def _weight(path: str) -> Any:
    return property(attrgetter(path))


def _stacked(path: str) -> Any:
    return property(lambda self: torch.stack([attrgetter(path)(block) for block in self.blocks]))


@final
class HookedModel(Transformer, EpisodeModel):
    """A TransformerLens ``HookedRootModule``, from `mechicl.load`. ``config`` holds its training settings."""

    W_E, W_pos, W_U, b_U = map(_weight, ("embed.W_E", "pos_embed.W_pos", "unembed.W_U", "unembed.b_U"))
    W_Q, W_K, W_V, W_O = map(_stacked, ("attn.W_Q", "attn.W_K", "attn.W_V", "attn.W_O"))
    b_Q, b_K, b_V, b_O = map(_stacked, ("attn.b_Q", "attn.b_K", "attn.b_V", "attn.b_O"))
    W_in, b_in, W_out, b_out = map(_stacked, ("mlp.W_in", "mlp.b_in", "mlp.W_out", "mlp.b_out"))

    def __init__(self, weights: Weights, config: Config, name: str = "mechicl") -> None:
        super().__init__(ModelConfig(config.layers, len(weights["embed.W_E"]), name))
        self._add_encoder(config)
        self.load_state_dict(weights)
        self.setup()
        self.eval()

    def forward(
        self,
        input: Any,
        return_type: str | None = "logits",
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        """Logits ``[batch, pos, label]`` for tokens ``[batch, pos]``. Only the last position's were trained.

        As in HookedTransformer, with ``start_at_layer`` the input is the residual stream, with ``stop_at_layer`` the
        output is, and ``return_type=None`` skips the logits.
        """
        if return_type not in ("logits", None):
            raise MechiclError(
                "return_type must be 'logits' or None: the tokens hold no answer to take a loss against."
            )
        if start_at_layer is None:
            input = self._encoded(self.to_tokens(input))
        return super().forward(input, return_type, start_at_layer, stop_at_layer)

    def query_logits(self, tokens: Int[Tensor, "n pos"]) -> Float[Tensor, "n label"]:
        """``model(tokens)[:, -1]``, without computing the logits of the other positions."""
        return self.logits_from_stream(self(tokens, stop_at_layer=0))

    def logits_from_stream(self, stream: Float[Tensor, "n pos d_model"]) -> Float[Tensor, "n label"]:
        """The same, from the stream that enters the first block."""
        return self.unembed(self.ln_final(self(stream, start_at_layer=0, stop_at_layer=self.cfg.n_layers))[:, -1])

    def forward_images(self, images: Any, labels: Any) -> Float[Tensor, "n 17 label"]:
        """Logits from pixels ``[n, 9, h, w]`` of any size, in [0, 1] with 1 for white, and labels ``[n, 9]``.

        The last label is the answer, which the model never sees. It may be left out.
        """
        return self(self.embed_images(*self.checked_images(images, labels)), start_at_layer=0)

    def embed_images(
        self, images: Float[Tensor, "n 9 h w"], labels: Int[Tensor, "n 8"]
    ) -> Float[Tensor, "n 17 d_model"]:
        return self._add_positions(self._image_vectors(images, labels))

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
        bias = self.b_O[: layer + 1 if mlp_input else layer].sum(dim=0)
        return bias + self.b_out[:layer].sum(dim=0) if include_mlp_biases else bias

    def _dormancy(self, name: object) -> str | None:
        flag = _HOOK_FLAGS.get(name.rpartition(".")[2]) if isinstance(name, str) else None
        dormant = flag and not getattr(self.cfg, flag)
        return f"A hook on {name} would never run: call model.set_{flag}(True) first." if dormant else None

    def _require_live(self, name: object) -> None:
        if message := self._dormancy(name):
            raise MechiclError(message)
