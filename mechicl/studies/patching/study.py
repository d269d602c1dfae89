"""Activation patching at any site, or of every head and MLP as one table."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

import probes
from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.task.counterfactuals import Pairs


def patch_site(model: HookedModel, pairs: Pairs, site: str, normalize: bool, **options: Any) -> probes.Result:
    """``site`` may be ``components``. Where the two runs differ too little to normalise by, the values are raw."""
    if site == "components":
        patch = partial(patch_components, model, pairs, **options)
    else:
        patch = partial(probes.patch_activations, model, *pairs.arguments, site, **options)
    try:
        return patch(normalize=normalize)
    except probes.NoGap:
        name = model.cfg.model_name
        say(f"{name} does not tell these episodes from their counterfactuals, so the values below are raw.")
        return patch(normalize=False)


def patch_components(
    model: HookedModel, pairs: Pairs, by_position: bool | None = None, **options: Any
) -> probes.Result:
    """``probes.patch_activations`` for the heads' ``z`` and the MLPs' outputs, joined along a component axis."""

    def patch(site: str) -> probes.Result:
        return probes.patch_activations(model, *pairs.arguments, site, by_position=bool(by_position), **options)

    heads = patch("z")
    names = [f"H{head}" for head in heads.axes["head"]]
    axes = {axis: labels for axis, labels in heads.axes.items() if axis != "head"}
    if model.cfg.attn_only:
        return replace(heads, axes=axes | {"component": names})
    mlps = patch("mlp_out")
    values, low, high = (
        torch.cat([getattr(heads, part), getattr(mlps, part)[..., None]], dim=-1) for part in ("values", "low", "high")
    )
    return replace(heads, axes=axes | {"component": [*names, "MLP"]}, values=values, low=low, high=high)
