"""Activation patching, also called causal tracing or an interchange intervention."""

from collections.abc import Iterable
from itertools import product

from jaxtyping import Integer
from torch import Tensor

from probes.backends.choice import choose_backend
from probes.core.checks import Model, ProbeError, check_choice, checked_indices
from probes.core.contrast import Contrast, Patches, Sides, Sweep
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
    positions: Positions = None,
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
        positions: Where to patch: a list, in which -1 is a prompt's last token; a mask; or a task's roles. By default,
            everywhere.
        by_position: Whether to patch one position, or one role of a task, at a time. By default, only at sites without
            heads or neurons, and without ``positions``.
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
    layout = task.prompts.layout
    if SITES[site].is_final and positions is not None:
        raise ProbeError(f"{site} acts once, at the positions that are measured: leave positions out.")
    if site == "pattern" and layout and layout.realigned:
        raise ProbeError("A pattern cannot move between prompts whose spans differ in length: patch q, k or z.")
    where = task.positions(positions)
    roles = [role for role in layout.paired_roles if (layout.mask(role) & where).any()] if layout else []
    by_position = by_position if positions is None else bool(by_position)
    axes = _axes(model, site, by_position, layers, roles or list(range(task.prompts.width)))
    by_column = "position" in axes and not layout
    masks = [] if positions is None else [where]
    if "position" in axes and layout:
        masks = [layout.mask(role) & where for role in roles]
    backend = choose_backend(task.prompts, method, site)

    def patched(batch: Batch, sides: Sides) -> Sweep:
        grid = axes | {"position": list(range(len(batch.columns)))} if by_column else axes
        places = product(grid["layer"], grid["position"] if by_column else [None], range(len(masks) or 1), _units(grid))
        cells = [Cell(layer, column, unit, mask) for layer, column, mask, unit in places]
        within = [sides.from_clean(batch.of(mask)) for mask in masks]
        values, base, source = backend.patch_cells(sides, Patches(site, cells, within or None))
        values = values.view(*map(len, grid.values()), -1)
        return batch.widen(values, 1, base) if by_column else values, base, source

    return task.average(patched, axes, normalize, batch_size, keep_episodes)


def _axes(model: Model, site: str, by_position: bool | None, layers: Iterable[int] | int | None, places: list) -> Axes:
    axes = {"layer": sorted(checked_indices("layer", layers, model.cfg.n_layers))}
    unit = SITES[site].unit
    if SITES[site].is_final:
        if by_position or axes["layer"][-1] != model.cfg.n_layers - 1:
            raise ProbeError(f"{site} acts once, after the last layer at the last token: give no layer or position.")
        return {"layer": axes["layer"][-1:]}
    if unit is None if by_position is None else by_position:
        axes["position"] = places
    if unit == "head":
        axes[unit] = list(range(key_value_heads(model) if site in ("k", "v") else model.cfg.n_heads))
    elif unit == "neuron":
        axes[unit] = list(range(neurons_per_layer(model)))
    return axes


def _units(axes: Axes) -> list[int] | list[None]:
    return axes.get("head") or axes.get("neuron") or [None]
