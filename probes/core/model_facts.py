"""What a model really does, from its behaviour and its real weights. Its ``cfg`` can be wrong or silent.

A probe asks here, and then gives the right value or refuses with the name of the feature that it cannot handle.
"""

import re
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, Unsupported, device_of, holds
from probes.core.layers import stored_weight, weight_and_bias
from probes.core.logit_map import scales_logits, soft_cap
from probes.core.modes import full_precision
from probes.core.running import watch
from probes.core.structure import (
    has_hooks,
    is_bridge,
    require_unhooked_layers,
    without_hooks,
    wrapped_config,
)

_MASKED = -1e4
"""No attention score is as low unless it is masked."""
_UNKNOWN_NORM = re.compile(r"(?!hook_|[qk]_norm$).*norm.*")


def has_mlps(model: Model) -> bool:
    return not getattr(model.cfg, "attn_only", False)


def mlp_stream(model: Model) -> str:
    """The site that an MLP reads. In a parallel block, that is the one that its attention reads.

    Paths and edges check this on the logits.
    """
    return "resid_pre" if getattr(model.cfg, "parallel_attn_mlp", False) else "resid_mid"


def key_value_heads(model: Model) -> int:
    W_K = stored_weight(model.blocks[0].attn, "K")
    if W_K is not None and W_K.ndim == 3:
        return len(W_K)
    return getattr(model.cfg, "n_key_value_heads", None) or model.cfg.n_heads


def neurons_per_layer(model: Model) -> int:
    outputs = [stored_weight(getattr(block, "mlp", None), "out") for block in model.blocks]
    if not all(isinstance(W_out, Tensor) and W_out.ndim == 2 for W_out in outputs):
        raise ProbeError(
            "This model's MLPs have no one row of neurons, as in a mixture of experts: probe its whole MLPs."
        )
    if len(widths := {len(W_out) for W_out in outputs if W_out is not None}) > 1:
        raise ProbeError("This model's MLPs differ in width from layer to layer: probe its whole MLPs.")
    return widths.pop()


def visible_keys(model: Model, tokens: Int[Tensor, "n position"]) -> Bool[Tensor, "layer query key"]:
    """The keys that each layer's mask lets a query see, in an episode as long as these."""
    blocks = [f"blocks.{layer}.attn" for layer in range(model.cfg.n_layers)]
    # With no query to prefer one key, a pattern is zero only where it is masked. A bridge's scores may lack the mask.
    blind = [(f"{block}.hook_q", torch.zeros_like) for block in blocks]
    site, least = ("hook_pattern", 0.0) if is_bridge(model) else ("hook_attn_scores", _MASKED)
    # A user's hook may fit only the whole batch.
    tokens = tokens if has_hooks(model) else tokens[:1]
    cache = watch(model, tokens, names := [f"{block}.{site}" for block in blocks], blind)[1]
    if any(cache[name].shape[-1] != tokens.shape[1] for name in names):
        raise ProbeError("This model attends to more keys than it has tokens, as with attention sinks: use record.")
    return torch.stack([(cache[name][0] > least).any(dim=0) for name in names])


class Affine(NamedTuple):
    """A norm is ``gain * x / scale(x) + shift``, after taking away the mean of ``x`` if it ``centres``."""

    gain: Float[Tensor, " width"] | None = None
    shift: Float[Tensor, " width"] | None = None
    centres: bool = False

    def fold(
        self, weight: Float[Tensor, "*batch width out"], bias: Float[Tensor, "*batch out"] | None = None
    ) -> tuple[Float[Tensor, "*batch width out"], Tensor]:
        """The weight and bias of a layer that reads this norm, as they act on ``x / scale(x)``."""
        bias = torch.zeros_like(weight[..., 0, :]) if bias is None else bias
        bias = bias if self.shift is None else bias + self.shift @ weight
        weight = weight if self.gain is None else weight * self.gain[:, None]
        return weight - weight.mean(dim=-2, keepdim=True) if self.centres else weight, bias

    def after(self, outputs: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        """The weight of a layer that this norm follows, with the norm folded in but for its scale and shift."""
        outputs = outputs - outputs.mean(dim=-1, keepdim=True) if self.centres else outputs
        return outputs if self.gain is None else outputs * self.gain


def norm_of(model: Model, owner: object, name: str, shape: tuple[int, ...] | None = None) -> Affine:
    """The norm of this name, if there is one. A bridge's is measured, as some add 1 to their stored gain."""
    if (norm := getattr(owner, name, None)) is None or isinstance(norm, torch.nn.Identity):
        return Affine()
    if not is_bridge(model):
        gain, shift = (getattr(norm, ours, getattr(norm, its, None)) for ours, its in (("w", "weight"), ("b", "bias")))
        centres = str(model.cfg.normalization_type).startswith("LN")
        gain, shift = (None if part is None else part.detach() for part in (gain, shift))
        return Affine(gain, shift, centres)
    parameter = next(model.parameters())
    shape = shape or (model.cfg.d_model,)
    signs = (-1.0) ** torch.arange(shape[-1], dtype=parameter.dtype, device=parameter.device)
    unit = (signs - signs.mean()) / signs.std(correction=0)
    # So large that the norm's epsilon is lost.
    inputs = 1e3 * torch.stack([unit, -unit, unit + 1])[:, None].expand(-1, shape[0] if shape[1:] else 1, -1)
    up, down, lifted = norm(inputs.contiguous().view(1, 3, *shape)).detach().view(3, *shape)
    gain = (up - down) / (2 * unit)
    shift = (up + down) / 2
    if (centres := _close(lifted, up)) or _close(lifted, gain * (unit + 1) / 2**0.5 + shift):
        return Affine(gain.flatten(), shift.flatten(), centres)
    raise Unsupported(f"This model's {name} is neither a LayerNorm nor an RMS norm: use patch_activations.")


def head_norm(model: Model, attention: Any, part: str) -> tuple[Affine, int]:
    """The norm on the queries or keys, for ``part`` q or k, and the width that it normalises over."""
    if (norm := getattr(attention, f"{part}_norm", None)) is None or isinstance(norm, torch.nn.Identity):
        return Affine(), 1
    if not isinstance(weight := getattr(norm, "weight", None), Tensor):
        raise Unsupported(f"This model's {part}_norm has no one weight to fold in: use patch_activations.")
    return norm_of(model, attention, f"{part}_norm", tuple(weight.shape)), weight.shape[-1]


@full_precision()
def require_linear_heads(model: Model) -> None:
    """For the probes that read a head's weights alone: those and its norms must give what the model computes.

    A hook point's hooks change activations and no weight, so they are left out.
    """
    for layer, block in enumerate(model.blocks):
        require_unhooked_layers(block.attn, f"blocks.{layer}.attn")
    if not is_bridge(model):
        return
    sites = "hook_resid_pre", "attn.hook_v", "attn.hook_pattern", "attn.hook_z", "hook_attn_out"
    names = [[f"blocks.{layer}.{site}" for site in sites] for layer in range(model.cfg.n_layers)]
    with without_hooks(model):
        _, cache = watch(
            model, torch.arange(1, 4, device=device_of(model))[None], [n for layer in names for n in layer]
        )
        _compare_heads(model, names, cache)


def _compare_heads(model: Model, names: list[list[str]], cache: dict[str, Tensor]) -> None:
    for block, layer in zip(model.blocks, names, strict=True):
        stream, v, pattern, z, output = (cache[name] for name in layer)
        W_V, b_V = weight_and_bias(block.attn, "V")
        W_O, b_O = weight_and_bias(block.attn, "O")
        before, after = (getattr(block, name, None) or torch.nn.Identity() for name in ("ln1", "ln1_post"))
        unknown = any(_UNKNOWN_NORM.fullmatch(name) for name, _ in block.attn.named_children())
        linear = (
            not unknown
            and not getattr(wrapped_config(model), "clip_qkv", None)
            and (W_V.shape[1:], W_O.shape[:2]) == ((stream.shape[-1], v.shape[-1]), z.shape[2:])
            and _close(torch.einsum("npm,hmd->nphd", before(stream), W_V) + b_V, v)
            and _close(torch.einsum("nhqk,nkhd->nqhd", pattern, v.repeat_interleave(len(W_O) // len(W_V), 2)), z)
            and _in_proportion(after(torch.einsum("nphd,hdm->npm", z, W_O) + b_O), output)
        )
        if not linear:
            raise refusal(model, "This probe needs heads that their weights describe")


def refusal(model: Model, need: str) -> Unsupported:
    """For a check that has failed. It names the features of the model that are known to make such checks fail."""
    blocks = list(model.blocks)
    original = wrapped_config(model)
    features = {
        "a norm after its attention or MLP": any(hasattr(block, "ln1_post") for block in blocks),
        "a gate on its heads": any(hasattr(block.attn, gate) for block in blocks for gate in ("hook_q_gate", "gate")),
        "a soft cap on its logits": soft_cap(model) > 0,
        "scaled logits": scales_logits(model),
        "scaled sublayer outputs": getattr(original, "residual_multiplier", 1) != 1,
        "further layers between its stream and its vocabulary": hasattr(model, "mlm_head")
        or hasattr(model, "project_out"),
        "a norm on the stream itself (post-LN)": is_bridge(model) and _normalises_its_stream(model),
        "a weight that is NaN or infinite": not all(holds(weight.isfinite()) for weight in model.parameters()),
        "a limit on its queries, keys and values": bool(getattr(original, "clip_qkv", None)),
        "hooks": has_hooks(model),
    }
    found = " and ".join(name for name, present in features.items() if present)
    cause = f"this model has {found}" if found else "this model computes something else"
    return Unsupported(f"{need}, and {cause}: use patch_activations or ablate.")


def _normalises_its_stream(model: Model) -> bool:
    """Whether a layer's attention reads the stream as it is, though the layer has a norm by the name of one before
    it."""
    if not hasattr(block := model.blocks[0], "ln1"):
        return False
    order: list[str] = []
    with (
        block.ln1.register_forward_hook(lambda *_: order.append("norm")),
        block.attn.register_forward_pre_hook(lambda *_: order.append("attention")),
    ):
        watch(model, torch.arange(1, 4, device=device_of(model))[None], [])
    return order[:1] == ["attention"]


def _close(found: Tensor, expected: Tensor) -> bool:
    return holds((found - expected).abs() <= 1e-3 * expected.abs().amax() + 1e-6)


def _in_proportion(found: Tensor, expected: Tensor) -> bool:
    """By a factor that is not negative."""
    return _close(found * expected.norm() / found.norm().clamp(min=1e-20), expected)
