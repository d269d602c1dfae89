"""Activation patching at any site, or of every head and MLP as one table."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import probes
from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.task.counterfactuals import Pairs

_FEWEST_EPISODES = 16


def patch_site(model: HookedModel, pairs: Pairs, site: str, normalize: bool, **options: Any) -> probes.Result:
    """``site`` may be ``components``. Where the two runs differ too little to normalise by, the values are raw."""
    patch = partial(_patch, model, pairs, site, **options)
    try:
        return patch(normalize=normalize)
    except probes.NoGap:
        name = model.cfg.model_name
        say(f"{name} does not tell these episodes from their counterfactuals, so the values below are raw.")
        return patch(normalize=False)


def patch_all_layers(model: HookedModel, pairs: Pairs, site: str, normalize: bool, **options: Any) -> probes.Result:
    """On the first of the pairs: few enough to cost about what one layer does on all, or more if those show no gap."""
    count = max(_FEWEST_EPISODES, len(pairs) // model.cfg.n_layers)
    while count < len(pairs):
        with suppress(probes.NoGap):
            return _patch(model, pairs[:count], site, normalize=normalize, **options)
        count *= 4
    return _patch(model, pairs, site, normalize=normalize, **options)


def _patch(model: HookedModel, pairs: Pairs, site: str, **options: Any) -> probes.Result:
    if site == "components":
        return patch_components(model, pairs, **options)
    return probes.patch_activations(model, *pairs.arguments, site, **options)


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
