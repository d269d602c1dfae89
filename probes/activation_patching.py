"""Activation patching, also called causal tracing or an interchange intervention."""

from collections.abc import Iterable
from itertools import product

from jaxtyping import Integer
from torch import Tensor

from probes.backends.choice import choose_backend
from probes.core.checks import Model, ProbeError, check_choice, checked_indices
from probes.core.contrast import Contrast, Sides, Sweep
from probes.core.metrics import Function
from probes.core.model_facts import has_mlps, key_value_heads, neurons_per_layer
from probes.core.modes import probe
from probes.core.prompts import Batch, Mask, Positions
from probes.core.result import Axes, Result
from probes.core.sites import SITES, Cell


@probe
def patch_activations(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    site: str = "resid_pre",
    *,
    by_position: bool | None = None,
    layers: Iterable[int] | int | None = None,
    direction: str = "denoise",
    metric: str | Function = "logit_diff",
    at: Positions = None,
    normalize: bool = False,
    method: str = "auto",
    batch_size: int | None = None,
    attention_mask: Mask = None,
    corrupt_answers: Integer[Tensor, "episode ..."] | None = None,
    keep_episodes: bool = False,
) -> Result:
    """Activation patching: the metric with one activation at a time taken from the other run.

    Args:
        site: ``resid_pre``, ``resid_mid``, ``resid_post``, ``attn_out``, ``mlp_out``, ``z``, ``q``, ``k``, ``v``,
            ``pattern``, ``neuron``, ``ln1_scale``, ``ln2_scale`` or ``ln_final_scale``.
        by_position: Whether to patch one position at a time. By default, only at sites without heads or neurons.
        layers: The layers to probe. By default, all.

    Returns:
        A `Result` with the axes layer, then position if ``by_position``, then head or neuron where the site has them.
        Its baselines are ``clean`` and ``corrupt``.

    Examples:
        >>> result = probes.patch_activations(model, *pairs.arguments, "z", normalize=True)
        >>> list(result.axes)
        ['layer', 'head']
    """
    task = Contrast(
        model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, corrupt_answers, direction, at=at
    )
    check_choice("site", site, list(SITES))
    if site in ("mlp_out", "neuron", "ln2_scale") and not has_mlps(model):
        raise ProbeError(f"This model is attention only, so it has no site {site!r}: use z or attn_out.")
    axes = _axes(model, site, by_position, layers, task.prompts.width)
    backend = choose_backend(task.prompts, method, site)

    def patched(batch: Batch, sides: Sides) -> Sweep:
        grid = axes | {"position": list(range(len(batch.columns)))} if "position" in axes else axes
        cells = [Cell(*cell) for cell in product(grid["layer"], grid.get("position", [None]), _units(grid))]
        values, base, source = backend.patch_cells(sides, site, cells)
        values = values.view(*map(len, grid.values()), -1)
        return batch.widen(values, 1, base) if "position" in axes else values, base, source

    return task.average(patched, axes, normalize, batch_size, keep_episodes)


def _axes(model: Model, site: str, by_position: bool | None, layers: Iterable[int] | int | None, length: int) -> Axes:
    axes = {"layer": sorted(checked_indices("layer", layers, model.cfg.n_layers))}
    unit = SITES[site].unit
    if SITES[site].is_final:
        if by_position or axes["layer"][-1] != model.cfg.n_layers - 1:
            raise ProbeError(f"{site} acts once, after the last layer at the last token: give no layer or position.")
        return {"layer": axes["layer"][-1:]}
    if unit is None if by_position is None else by_position:
        axes["position"] = list(range(length))
    if unit == "head":
        axes[unit] = list(range(key_value_heads(model) if site in ("k", "v") else model.cfg.n_heads))
    elif unit == "neuron":
        axes[unit] = list(range(neurons_per_layer(model)))
    return axes


def _units(axes: Axes) -> list[int] | list[None]:
    return axes.get("head") or axes.get("neuron") or [None]
