"""A model's dimensions, position code and initial weights."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from mechicl.config import Config

EPS = 1e-5

Weights = dict[str, Tensor]
"""Tensors under TransformerLens's names and in its shapes, with the ResNet's under ``encoder.``."""

# The standard deviation of a unit normal that is cut off at ±2.
_TRUNCATED_STD = 0.87962566


@dataclass
class ModelConfig:
    """What TransformerLens reads from ``model.cfg``. It is not frozen because its tools switch the ``use_`` flags."""

    n_layers: int
    d_vocab: int
    model_name: str
    n_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    n_ctx: int
    eps: float = EPS
    act_fn: str = "gelu_new"
    normalization_type: str = "LN"
    positional_embedding_type: str = "standard"
    attention_dir: str = "causal"
    attn_only: bool = False
    n_key_value_heads: int | None = None
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    use_attn_result: bool = False
    use_split_qkv_input: bool = False
    use_hook_mlp_in: bool = False
    use_attn_in: bool = False
    default_prepend_bos: bool = False
    n_params: int = 0
    """As TransformerLens counts them: the blocks' matrices alone."""

    @classmethod
    def of(cls, config: Config, labels: int, name: str = "mechicl") -> "ModelConfig":
        return cls(
            n_layers=config.layers,
            d_vocab=labels,
            model_name=name,
            n_heads=config.heads,
            d_model=config.d_model,
            d_head=config.d_model // config.heads,
            d_mlp=config.mlp_width,
            n_ctx=config.positions,
            attn_only=not config.mlp_width,
        )

    @property
    def d_vocab_out(self) -> int:
        return self.d_vocab


def sinusoids(positions: int, d_model: int) -> Float[Tensor, "position d_model"]:
    angles = torch.arange(positions)[:, None] * 30.0 ** (-torch.arange(0, d_model, 2) / d_model)
    return torch.cat([angles.sin(), angles.cos()[:, : d_model // 2]], dim=1)


def truncated_normal(shape: tuple[int, ...], sigma: float, rng: Generator, rescaled: bool = True) -> Tensor:
    """A normal cut off at ±2σ, ``rescaled`` to a std of σ. Haiku's ``TruncatedNormal`` is not, so has 0.88 σ."""
    # Not nn.init.trunc_normal_, whose draws differ between versions of PyTorch.
    values = torch.randn(shape, generator=rng)
    while (outside := values.abs() > 2).any():
        values = torch.where(outside, torch.randn(shape, generator=rng), values)
    return values * (sigma / _TRUNCATED_STD if rescaled else sigma)


def initial_weights(config: Config, labels: int, rng: Generator) -> Weights:
    """The Transformer before training. Linear weights have variance 1/fan-in.

    The quick scales enlarge the label embeddings, and shrink the outputs of all MLPs and of attention past the second
    layer, so that a deep model starts close to the two layers that induction needs.
    """
    quick = config.init == "quick"
    damping = 0.1 if quick else 1.0
    d_model = config.d_model
    heads = config.heads
    d_head = config.d_model // config.heads
    d_mlp = config.mlp_width

    def linear(*shape: int, fan_in: int = d_model) -> Tensor:
        return truncated_normal(shape, fan_in**-0.5, rng)

    sigma = config.label_scale * (0.3 if quick else 0.02)
    weights = {"embed.W_E": truncated_normal((labels, d_model), sigma, rng, rescaled=quick)}
    for layer in range(config.layers):
        block = {f"attn.W_{part}": linear(heads, d_model, d_head) for part in "QKV"}
        block |= {f"attn.b_{part}": torch.zeros(heads, d_head) for part in "QKV"}
        block |= {"attn.b_O": torch.zeros(d_model), "ln1.w": torch.ones(d_model), "ln1.b": torch.zeros(d_model)}
        block["attn.W_O"] = linear(heads, d_head, d_model) * (1.0 if layer < 2 else damping)
        if d_mlp:
            block |= {"mlp.b_out": torch.zeros(d_model), "ln2.w": torch.ones(d_model), "ln2.b": torch.zeros(d_model)}
            block["mlp.W_in"] = linear(d_model, d_mlp)
            block["mlp.b_in"] = torch.zeros(d_mlp)
            block["mlp.W_out"] = linear(d_mlp, d_model, fan_in=d_mlp) * damping
        weights |= {f"blocks.{layer}.{name}": value for name, value in block.items()}
    weights["ln_final.w"] = torch.full((d_model,), float(config.final_gain))
    weights["ln_final.b"] = torch.zeros(d_model)
    copied = config.copy_output or config.tie_output
    weights["unembed.W_U"] = weights["embed.W_E"].T.contiguous() if copied else linear(d_model, labels)
    weights["unembed.b_U"] = torch.zeros(labels)
    return weights


def centred(x: Float[Tensor, "*n d_model"]) -> Float[Tensor, "*n d_model"]:
    return x - x.mean(dim=-1, keepdim=True)


def fold_norm(
    gain: Float[Tensor, " d_model"], weight: Float[Tensor, "*batch d_model out"]
) -> Float[Tensor, "*batch d_model out"]:
    """A matrix that reads through a LayerNorm, with the norm's centring and gain folded in.

    ``x / scale @ fold_norm(gain, W)`` is ``norm(x) @ W``, less the constant that the norm's bias adds.
    """
    return centred(weight.mT * gain).mT


def under(prefix: str, tensors: Weights) -> Weights:
    """The tensors whose names start with ``prefix``, without it."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Weights) -> Weights:
    return {prefix + name: value for name, value in tensors.items()}


def has_hooks(module: torch.nn.Module) -> bool:
    """TransformerLens's or PyTorch's own, on it or on any of its parts."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
