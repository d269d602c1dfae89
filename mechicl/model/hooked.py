"""The model that users hold: the encoder and the Transformer, with the members that TransformerLens's tools call."""

from operator import attrgetter
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Integer
from torch import Tensor
from transformer_lens import FactoredMatrix
from transformer_lens.utilities import composition_scores

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import ModelConfig, Weights
from mechicl.model.clamps import Clamping
from mechicl.model.episode_model import EpisodeModel
from mechicl.model.final_gain import Directions
from mechicl.model.processing import Cache, process_weights
from mechicl.model.read_only import ReadOnly
from mechicl.model.tokens import refuse_bos
from mechicl.model.transformer import HOOK_FLAGS, Transformer

_MATRICES = ("attn.W_Q", "attn.W_K", "attn.W_V", "attn.W_O", "mlp.W_in", "mlp.W_out")
_SHORT_NAMES = {"W_E": "embed", "W_pos": "pos_embed", "W_U": "unembed", "b_U": "unembed"}


def _weight(name: str) -> Any:
    return property(attrgetter(f"{_SHORT_NAMES[name]}.{name}"))


def _stacked(path: str) -> Any:
    def stack(self: Transformer) -> Tensor:
        if self.cfg.attn_only and path.startswith("mlp."):
            raise AttributeError(f"This model is attention only, so it has no {path}.")
        return ReadOnly.of(torch.stack([attrgetter(path)(block) for block in self.blocks]), f"blocks[LAYER].{path}")

    return property(stack)


@final
class HookedModel(Transformer, EpisodeModel):
    """The model that `load` returns: a TransformerLens ``HookedRootModule`` behind an image encoder.

    It has HookedTransformer's names for its weights, hooks and methods.

    Args:
        weights: The tensors by TransformerLens's names, with the encoder's under ``encoder.``.
        config: The training settings, which it keeps as ``model.config``.
        name: What messages call it.

    Examples:
        >>> logits, cache = model.run_with_cache(episodes.tokens)
        >>> cache["pattern", 1].shape
        torch.Size([16, 8, 17, 17])
    """

    W_E, W_pos, W_U, b_U = map(_weight, _SHORT_NAMES)
    W_Q, W_K, W_V, W_O = map(_stacked, ("attn.W_Q", "attn.W_K", "attn.W_V", "attn.W_O"))
    b_Q, b_K, b_V, b_O = map(_stacked, ("attn.b_Q", "attn.b_K", "attn.b_V", "attn.b_O"))
    W_in, b_in, W_out, b_out = map(_stacked, ("mlp.W_in", "mlp.b_in", "mlp.W_out", "mlp.b_out"))

    def __init__(self, weights: Weights, config: Config, name: str = "mechicl") -> None:
        super().__init__(ModelConfig.of(config, len(weights["embed.W_E"]), name))
        self._add_encoder(config)
        self.load_state_dict(weights)
        self.setup()
        self.eval()
        self.cfg.n_params = sum(weight.numel() for name, weight in self.named_parameters() if name.endswith(_MATRICES))

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning to a weight's short name, as ``model.W_U *= 2`` does, assigns to the weight."""
        if name not in _SHORT_NAMES:
            return super().__setattr__(name, value)
        setattr(getattr(self, _SHORT_NAMES[name]), name, value)

    def forward(
        self,
        input: Any,
        return_type: str | None = "logits",
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
        *,
        answers: Any = None,
        loss_per_token: bool = False,
        tokens: Any = None,
        attention_mask: Tensor | None = None,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        shortformer_pos_embed: None = None,
    ) -> Any:
        """Logits ``[batch, pos, label]`` for tokens ``[batch, pos]``. Only the last position's were trained.

        As in HookedTransformer, with ``start_at_layer`` the input is the residual stream, with ``stop_at_layer`` the
        output is, and ``return_type`` may be ``"loss"`` (see `loss_fn`), ``"both"`` or ``None``. The ``match`` and
        ``copy`` clamps need ``tokens`` beside a stream.
        """
        if return_type not in ("logits", "loss", "both", None):
            raise MechiclError(f"There is no return_type {return_type!r}: use 'logits', 'loss', 'both' or None.")
        if attention_mask is not None and not attention_mask.all():
            raise MechiclError("Episodes are never padded: leave attention_mask out, and run each length by itself.")
        refuse_bos(prepend_bos)
        if start_at_layer is None:
            input = tokens = self.to_tokens(input)
        clamping = self._clamping(tokens)
        x = self._add_positions(self.embed(input)) if start_at_layer is None else input
        x = self._run_blocks(x, clamping, slice(start_at_layer, stop_at_layer))
        if stop_at_layer is not None:
            return x
        if return_type is None:
            self.ln_final(x)
            return None
        output = self._read_out(x, clamping)
        if return_type == "logits":
            return output
        loss = self.loss_fn(output, tokens, per_token=loss_per_token, answers=answers)
        return loss if return_type == "loss" else (output, loss)

    def _clamping(self, tokens: Any, labels: Tensor | None = None) -> Clamping:
        clamps = self.config.clamps
        classes = None
        if tokens is not None and (clamps or self._clamped_points):
            tokens = self.to_tokens(tokens)
            images = tokens[:, ::2]
            labels = tokens[:, 1::2] if self._are_labels(tokens[:, 1::2]) else None
            if ((images >= self.cfg.d_vocab) & (images < self.embed.size)).all():
                classes = self.sampler.classes_of(images)
        return self._announce(Clamping(clamps, labels, classes))

    def loss_fn(
        self, logits: Tensor, tokens: Any, attention_mask: None = None, per_token: bool = False, answers: Any = None
    ) -> Tensor:
        """The cross-entropy of the query's ``answers``, which training minimised: give ``batch.answers``.

        Without them it is, as for a language model, that of each next token which is a label. It was never trained.
        """
        if logits.ndim != 3:
            raise MechiclError(f"Logits of shape {list(logits.shape)} do not fit: give [batch, pos, label].")
        if answers is not None:
            right = torch.as_tensor(answers).to(logits.device, torch.long)
            n = len(logits)
            if right.shape not in ((n,), (n, 1), (n, 2)) and not (n == 1 and right.shape in ((), (2,))):
                raise MechiclError(f"Answers of shape {list(right.shape)} do not fit: give [{n}] or [{n}, 2].")
            right = right.reshape(n, -1)[:, :1]
            predictions = logits[:, -1:]
        elif tokens is not None:
            right = self.to_tokens(tokens)[:, 1::2]
            predictions = logits[:, : 2 * right.shape[1] : 2]
        if (answers is None and tokens is None) or not right.numel() or not self._are_labels(right):
            raise MechiclError("A loss needs labels to predict: give answers=batch.answers.")
        return F.cross_entropy(predictions.mT, right, reduction="none" if per_token else "mean")

    def input_to_embed(
        self, input: Any, prepend_bos: bool | None = None, **_: Any
    ) -> tuple[Tensor, Tensor, None, None]:
        """The stream that enters the first block, and the tokens. There is no shortformer embedding, and no mask."""
        tokens = self.to_tokens(input, prepend_bos=prepend_bos)
        return self(tokens, stop_at_layer=0), tokens, None, None

    def query_logits(self, tokens: Int[Tensor, "n pos"]) -> Float[Tensor, "n label"]:
        """``model(tokens)[:, -1]``, without computing the logits of the other positions."""
        return self.logits_from_stream(self(tokens, stop_at_layer=0), tokens)

    def logits_from_stream(
        self, stream: Float[Tensor, "n pos d_model"], tokens: Any = None, *, labels: Int[Tensor, "n pair"] | None = None
    ) -> Float[Tensor, "n label"]:
        """The same, from the stream that enters the first block. Clamps read the ``tokens``, or else the ``labels``."""
        clamping = self._clamping(tokens, labels)
        return self._read_out(self._run_blocks(stream, clamping), clamping, query_only=True)

    def forward_images(self, images: Any, labels: Any) -> Float[Tensor, "n position label"]:
        """Logits from pixels ``[n, pairs + 1, h, w]`` of any size, in [0, 1] with 1 for white, and their labels.

        The last label is the answer, which the model never sees. It may be left out.
        """
        images, labels = self.checked_images(images, labels)
        clamping = self._clamping(None, labels)
        return self._read_out(self._run_blocks(self.embed_images(images, labels), clamping), clamping)

    def embed_images(
        self, images: Float[Tensor, "n slot h w"], labels: Int[Tensor, "n pair"]
    ) -> Float[Tensor, "n position d_model"]:
        return self._add_positions(self._image_vectors(images, labels))

    def _weights(self) -> Weights:
        return self.state_dict()

    @property
    def _position_code(self) -> Float[Tensor, "position d_model"]:
        return self.pos_embed.W_pos

    @property
    def is_plain_transformer(self) -> bool:
        """Whether its weights say all that it computes, so that the probes may take their fast path."""
        return not self.config.clamps

    @property
    def W_E_pos(self) -> Float[Tensor, "label_and_position d_model"]:
        return ReadOnly.of(torch.cat([self.W_E, self.W_pos]), "W_E or W_pos")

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

    def set_use_attn_in(self, use_attn_in: bool) -> None:
        self.cfg.use_attn_in = use_attn_in

    def all_composition_scores(self, mode: str) -> Float[Tensor, "layer head later_layer later_head"]:
        """HookedTransformer's, on the weights as they are. ``probes.composition_scores`` folds the norms in first."""
        if mode not in ("Q", "K", "V"):
            raise MechiclError(f"There is no composition {mode!r}: use 'Q', 'K' or 'V'.")
        scores = composition_scores(self.OV, {"Q": self.QK, "K": self.QK.T, "V": self.OV}[mode], broadcast_dims=True)
        layer = torch.arange(self.cfg.n_layers, device=scores.device)
        return scores.where(layer[:, None, None, None] < layer[:, None], 0)

    def process_weights_(
        self,
        fold_ln: bool = True,
        center_writing_weights: bool = True,
        center_unembed: bool = True,
        fold_value_biases: bool = True,
    ) -> None:
        """HookedTransformer's processing, in place. The probabilities that the model gives stay the same."""
        process_weights(
            self,
            fold_ln=fold_ln,
            center_writing_weights=center_writing_weights,
            center_unembed=center_unembed,
            fold_value_biases=fold_value_biases,
        )

    def run_with_cache(
        self, *args: Any, return_cache_object: bool = True, remove_batch_dim: bool = False, **kwargs: Any
    ) -> tuple[Any, Any]:
        """With ``incl_bwd``, the cache also has the gradients of `loss_fn`, under names that end in ``_grad``."""
        if args and kwargs.get("start_at_layer") is None:
            args = (self.to_tokens(args[0]), *args[1:])
        if remove_batch_dim and args and len(args[0]) != 1:
            raise MechiclError(f"remove_batch_dim needs one episode, not {len(args[0])}: give tokens[0].")
        caching = {
            name: kwargs.pop(name) for name in ("names_filter", "incl_bwd", "device", "pos_slice") if name in kwargs
        }
        closing = {name: kwargs.pop(name) for name in ("reset_hooks_end", "clear_contexts") if name in kwargs}
        cache, forward, backward = self.get_caching_hooks(remove_batch_dim=remove_batch_dim, **caching)
        with self.hooks(forward, backward, **closing):
            out = self._with_backward(*args, **kwargs) if caching.get("incl_bwd") else self(*args, **kwargs)
        return out, Cache(cache, self, has_batch_dim=not remove_batch_dim) if return_cache_object else cache

    def _with_backward(self, input: Any, return_type: str | None = "logits", **kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled() or kwargs.get("stop_at_layer") is not None or not self.W_E.requires_grad:
            raise MechiclError(
                "incl_bwd needs the gradients of a loss: leave out inference_mode and stop_at_layer, and call "
                "model.requires_grad_()."
            )
        with torch.enable_grad():
            logits, loss = self(input, "both", **kwargs)
            loss.mean().backward()
        return {"logits": logits, "loss": loss, "both": (logits, loss), None: None}[return_type]

    def hooks(self, fwd_hooks: Any = (), *args: Any, **kwargs: Any) -> Any:
        """Refuses a hook that would never run, unless there is one on every name, as some tools attach."""
        if not {name for name, _ in fwd_hooks} >= self.hook_dict.keys():
            for name, _ in fwd_hooks:
                self._require_live(name)
        return super().hooks(fwd_hooks, *args, **kwargs)

    def remove_all_hook_fns(
        self, direction: Any = "both", including_permanent: bool = False, level: Any = None
    ) -> None:
        """Passes over the points without hooks. Clearing all of them takes longer than a short forward pass."""
        for point in self.hook_points():
            if point.fwd_hooks or point.bwd_hooks:
                point.remove_hooks(direction, including_permanent=including_permanent, level=level)

    def get_caching_hooks(self, *args: Any, **kwargs: Any) -> Any:
        cache, forward, backward = super().get_caching_hooks(*args, **kwargs)
        return cache, [(name, hook) for name, hook in forward if not self._dormancy(name)], backward

    def add_hook(self, name: Any, *args: Any, **kwargs: Any) -> None:
        self._require_live(name)
        super().add_hook(name, *args, **kwargs)

    def tokens_to_residual_directions(
        self, tokens: int | str | list[Any] | Integer[Tensor, "*shape"]
    ) -> Float[Tensor, "*shape d_model"]:
        """The direction that each label's logit reads from the normalised stream, with the final LayerNorm's gain."""
        labels = torch.as_tensor(self._read_names(tokens))
        if labels.is_floating_point() or not self._are_labels(labels := labels.long()):
            raise MechiclError(f"Only labels have logits: give tokens from 0 to {self.cfg.d_vocab - 1}.")
        return Directions.of(self.W_U.T[labels] * self.ln_final.w, self.ln_final.w)

    def _are_labels(self, ids: Int[Tensor, "..."]) -> bool:
        return bool(((ids >= 0) & (ids < self.cfg.d_vocab)).all())

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases that precede ``layer``, or that precede its MLP."""
        bias = self.b_O[: layer + 1 if mlp_input else layer].sum(dim=0)
        return bias + self.b_out[:layer].sum(dim=0) if include_mlp_biases and not self.cfg.attn_only else bias

    def _dormancy(self, name: object) -> str | None:
        flag = HOOK_FLAGS.get(name.rpartition(".")[2]) if isinstance(name, str) else None
        dormant = flag and not getattr(self.cfg, flag)
        return f"A hook on {name} would never run: call model.set_{flag}(True) first." if dormant else None

    def _require_live(self, name: object) -> None:
        """A filter of names must pick some hook that runs."""
        picked = list(filter(name, self.hook_dict)) if callable(name) else [name]
        if picked and all(map(self._dormancy, picked)):
            raise MechiclError(self._dormancy(picked[0]))
