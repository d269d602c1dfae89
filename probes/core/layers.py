"""A linear layer's weights as it applies them. Under an adapter such as LoRA, those are not the ones that it stores."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes.core.checks import Model, Unsupported, agree, device_of
from probes.core.structure import is_bridge, is_foreign

_LAYERS = {"Q": "q", "K": "k", "V": "v", "O": "o", "U": "unembed"}
"""A bridge's name for the layer behind a weight, where that is not the weight's own."""


def stored_weight(module: object, name: str) -> Tensor | None:
    """``W_name``, or ``None``. A bridge raises an error for one that it cannot split into heads."""
    try:
        weight = getattr(module, f"W_{name}", None)
    except (ValueError, NotImplementedError):
        return None
    return weight if isinstance(weight, Tensor) else None


def weight_and_bias(module: object, name: str) -> tuple[Tensor, Tensor]:
    """``W_name`` and ``b_name``, with zeros for a bias that the model lacks."""
    weight = stored_weight(module, name)
    if weight is None:
        raise Unsupported(f"This probe reads W_{name}, which the model lacks: use patch_activations.")
    if layer := _adapted(module, _LAYERS.get(name, name)):
        return _measured(layer, name, weight)
    bias = getattr(module, f"b_{name}", None)
    if bias is None:
        bias = weight.new_zeros(weight.shape[::2] if name in ("Q", "K", "V") else weight.shape[-1])
    return weight.detach(), bias.detach()


@torch.no_grad()
def embeddings(model: Model) -> Float[Tensor, "token d_model"]:
    """``W_E``."""
    if layer := _adapted(model, "embed"):
        return layer(torch.arange(len(model.W_E), device=device_of(model))[None])[0]
    return model.W_E.detach()


def _adapted(module: object, name: str) -> nn.Module | None:
    layer = getattr(getattr(module, name, None), "original_component", None) if is_bridge(module) else None
    return layer if layer is not None and is_foreign(layer) else None


@torch.no_grad()
def _measured(layer: nn.Module, name: str, stored: Tensor) -> tuple[Tensor, Tensor]:
    """A linear map is what it makes of zero and of each unit vector. Other inputs show whether it is one."""
    by_head = name in ("Q", "K", "V")
    width = stored.shape[1] if by_head else stored.shape[:-1].numel()
    units = torch.eye(width).to(stored)
    others = torch.randn(4, width, generator=torch.Generator().manual_seed(0)).to(stored)
    others *= torch.tensor([[0.1], [1], [10], [100]]).to(stored)
    bias = layer(torch.zeros_like(units[None, :1]))[0, 0]
    weight = layer(units[None])[0] - bias
    if not all(map(agree, others @ weight + bias, layer(others[None])[0])):
        raise Unsupported(
            f"This probe reads W_{name}, and that layer is a {type(layer).__name__} which is not linear: use "
            "patch_activations or ablate."
        )
    if by_head:
        return weight.view(width, len(stored), -1).transpose(0, 1), bias.view(len(stored), -1)
    return weight.view(stored.shape), bias
