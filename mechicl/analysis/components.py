"""Patching every head and MLP, as one table."""

from dataclasses import replace
from typing import Any

import torch

import probes
from mechicl.episodes.counterfactuals import Pairs
from mechicl.model.hooked import HookedModel
from probes.sites import layer_parts


def patch_components(
    model: HookedModel, pairs: Pairs, by_position: bool | None = None, **options: Any
) -> probes.Result:
    """``probes.patch_activations`` for the heads' ``z`` and the MLPs' outputs, joined along a component axis."""
    heads, mlps = (
        probes.patch_activations(model, *pairs.arguments, site, by_position=bool(by_position), **options)
        for site in ("z", "mlp_out")
    )
    values, low, high = (
        torch.cat([getattr(heads, part), getattr(mlps, part)[..., None]], dim=-1) for part in ("values", "low", "high")
    )
    return replace(heads, axes=mlps.axes | {"component": layer_parts(model)}, values=values, low=low, high=high)
