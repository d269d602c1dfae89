"""Activation patching with one run of the model for each cell."""

from functools import partial

import torch
from torch import Tensor

from probes.core.checks import Model, ProbeError, agree, holds, require_finite
from probes.core.contrast import Patches, Sides, Sweep
from probes.core.model_facts import refusal
from probes.core.progress import counted
from probes.core.running import run, watch
from probes.core.sites import SITES, Cell
from probes.core.task_layout import moved


def patch_cells(model: Model, sides: Sides, patches: Patches) -> Sweep:
    site, cells, masks, means = patches
    base = sides.base
    place = SITES[site]
    names = {place.hook_name(cell.layer) for cell in cells}
    source_logits, cache = watch(model, sides.source, names, at=sides.source_at)
    base_logits = run(model, base, at=sides.at)
    metric, other = sides.metrics(lambda: base_logits, lambda: source_logits)
    units = len({cell.unit for cell in cells})
    if place.unit and any(place.by_position(activation).shape[2:3] != (units,) for activation in cache.values()):
        raise refusal(model, f"Patching {site} needs one activation for each {place.unit}")
    require_patchable(model, site, cells[0].layer, base, source_logits, cache, sides.source_at)

    def patch(cell: Cell, activation: Tensor) -> Tensor:
        patched = activation.clone()
        old = place.by_position(patched)
        new = (
            place.by_position(cache[place.hook_name(cell.layer)]) if means is None else means[cell.layer].expand_as(old)
        )
        if sides.partners is not None:
            new = moved(new, sides.partners, old)
        if masks is not None:
            new = new.where(masks[cell.mask].view(*base.shape, *[1] * (old.ndim - 2)), old)
        old[:, *cell.where] = new[:, *cell.where]
        return patched

    values = []
    for cell in counted(cells, "This batch", len(cells), nested=True):
        values.append(metric(run(model, base, [(place.hook_name(cell.layer), partial(patch, cell))], at=sides.at)))
    return torch.stack(values), metric(base_logits), other(source_logits)


def require_patchable(
    model: Model,
    site: str,
    layer: int,
    base: Tensor,
    source_logits: Tensor,
    cache: dict[str, Tensor],
    at: Tensor | None = None,
) -> None:
    """Some models expose a hook that only watches, or that feeds one branch and not the stream."""
    name = SITES[site].hook_name(layer)
    works = True
    if not SITES[site].is_final and SITES[site].by_position(cache[name]).shape[:2] != base.shape:
        works = False
    elif site.startswith("resid"):
        moved = run(model, base, [(name, lambda _: cache[name].clone())], at=at)
        works = agree(moved, source_logits, torch.finfo(moved.dtype).eps ** 0.5)
    elif site in ("q", "k", "v", "pattern"):
        # TransformerLens's compatibility mode turns a pattern of NaN into zeros, so any change to z will do.
        z = SITES["z"].hook_name(layer)
        before, after = (watch(model, base, [z], edits)[1][z] for edits in ([], [(name, lambda x: x * torch.nan)]))
        works = base.is_meta or not holds(before == after) or holds(before == 0)
    elif site == "z" or SITES[site].is_scale:
        works = holds(run(model, base, [(name, lambda x: x * torch.nan)]).isnan().any())
    if not works:
        require_finite(model, source_logits.amax(dim=-1), "logits")
        raise ProbeError(
            f"On this model, what is written to {name} does not replace that activation: use another site."
        )
