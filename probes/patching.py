"""Activation patching."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.checks import Model, ProbeError, Unsupported, check_choice, checked_indices, checked_tokens, holds
from probes.fast.engine import Engine
from probes.fast.patched_runs import patch_cells
from probes.metrics import Metric
from probes.modes import probe
from probes.moments import Patched
from probes.result import Axes, Result
from probes.running import batches, last_logits, progress, record
from probes.sites import SITES, Cell, has_mlps

DIRECTIONS = ("denoise", "noise")


@probe
def patch_activations(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode *answer"],
    site: str = "resid_pre",
    *,
    by_position: bool | None = None,
    layers: Iterable[int] | int | None = None,
    direction: str = "denoise",
    metric: str = "logit_diff",
    normalize: bool = False,
    method: str = "auto",
    batch_size: int | None = None,
) -> Result:
    """The metric at the last position, with one activation at a time taken from the other run.

    ``denoise`` puts a clean activation into the corrupt run, and ``noise`` a corrupt one into the clean run. The axes
    are layer, then position if ``by_position``, then head or neuron where the site has them. By default, sites with
    heads or neurons are patched at all positions at once, and the others by position.

    With ``normalize``, 0 is the run patched into and 1 the run patched from. ``method`` is ``fast`` to run from the
    weights, ``plain`` to run the model once a cell, or ``auto`` for the first wherever it gives the model's logits.
    """
    clean = checked_tokens(model, clean_tokens)
    corrupt = checked_tokens(model, corrupt_tokens, like=clean)
    check_choice("site", site, [name for name in SITES if has_mlps(model) or name not in ("mlp_out", "neuron")])
    check_choice("direction", direction, DIRECTIONS)
    check_choice("method", method, ("auto", "fast", "plain"))
    measure, denoise = Metric.checked(metric, model, answers, len(clean)), direction == "denoise"
    axes = _axes(model, site, by_position, layers, clean.shape[1])
    cells = [Cell(*cell) for cell in product(axes["layer"], axes.get("position", [None]), _units(axes))]
    engine = _engine(model, method, clean, corrupt)
    sweep = partial(_through_hooks, model) if engine is None else partial(_from_weights, engine)
    gathered, parts = Patched(normalize, denoise), batches(clean, batch_size)
    with progress(f"Patching {site}", len(cells) * len(parts)) as advance:
        for rows in parts:
            values, base, source = sweep(
                _Batch(clean[rows], corrupt[rows], measure[rows], denoise), site, cells, advance
            )
            gathered.add(values.view(*map(len, axes.values()), -1), base, source)
    return measure.bounded(gathered.result(measure.quantity, axes))


def _axes(model: Model, site: str, by_position: bool | None, layers: Iterable[int] | int | None, length: int) -> Axes:
    axes, unit = {"layer": sorted(checked_indices("layer", layers, model.cfg.n_layers))}, SITES[site].unit
    if unit is None if by_position is None else by_position:
        axes["position"] = list(range(length))
    if unit == "head":
        shared = getattr(model.cfg, "n_key_value_heads", None) if site in ("k", "v") else None
        axes[unit] = list(range(shared or model.cfg.n_heads))
    elif unit == "neuron":
        axes[unit] = list(range(model.cfg.d_mlp))
    return axes


def _units(axes: Axes) -> list[int] | list[None]:
    return axes.get("head") or axes.get("neuron") or [None]


def _engine(model: Model, method: str, *tokens: Tensor) -> Engine | None:
    try:
        return None if method == "plain" else Engine(model, *tokens)
    except Unsupported:
        if method == "fast":
            raise
        return None


_Sweep = tuple[Float[Tensor, "cell episode"], Float[Tensor, " episode"], Float[Tensor, " episode"]]
"""The metric for each cell, for the run patched into, and for the run patched from."""


class _Batch(NamedTuple):
    clean: Tensor
    corrupt: Tensor
    metric: Metric
    denoise: bool


def _from_weights(engine: Engine, batch: _Batch, site: str, cells: list[Cell], advance: Callable[[int], Any]) -> _Sweep:
    clean, corrupt, metric, denoise = batch
    keep = ("q", "pattern", "z") if site in ("q", "k", "v", "pattern") else (site,)
    clean_run, corrupt_run = engine.trace(clean, keep), engine.trace(corrupt, keep)
    metric = engine.against(metric, clean_run)
    base, source = (corrupt_run, clean_run) if denoise else (clean_run, corrupt_run)
    values = patch_cells(engine, base, source, site, cells, metric, advance)
    return values, engine.outcome(metric, base), engine.outcome(metric, source)


def _through_hooks(model: Model, batch: _Batch, site: str, cells: list[Cell], advance: Callable[[int], Any]) -> _Sweep:
    (clean, corrupt, metric, denoise), place = batch, SITES[site]
    base, source = (corrupt, clean) if denoise else (clean, corrupt)
    source_logits, cache = record(model, source, {place.hook_name(cell.layer) for cell in cells})
    base_logits = last_logits(model, base)
    metric = metric.against(source_logits if denoise else base_logits)
    _require_patchable(model, site, cells[0].layer, base, source_logits, cache)

    def patch(cell: Cell, activation: Tensor) -> Tensor:
        patched, where = activation.clone(), (slice(None), *cell.where)
        place.by_position(patched)[where] = place.by_position(cache[place.hook_name(cell.layer)])[where]
        return patched

    values = []
    for cell in cells:
        values.append(metric(last_logits(model, base, [(place.hook_name(cell.layer), partial(patch, cell))])))
        advance(1)
    return torch.stack(values), metric(base_logits), metric(source_logits)


def _require_patchable(
    model: Model, site: str, layer: int, base: Tensor, source_logits: Tensor, cache: dict[str, Tensor]
) -> None:
    """Some models expose a hook that only watches, or that feeds one branch and not the stream."""
    name, works = SITES[site].hook_name(layer), True
    if site.startswith("resid"):
        moved = last_logits(model, base, [(name, lambda _: cache[name].clone())])
        tolerance = torch.finfo(moved.dtype).eps ** 0.5 * source_logits.abs().amax().clamp(min=1)
        works = holds((moved - source_logits).abs() <= tolerance)
    elif SITES[site].unit == "head":
        works = not holds(last_logits(model, base, [(name, lambda x: x * torch.nan)]).isfinite()) or base.is_meta
    if not works:
        raise ProbeError(
            f"On this model, what is written to {name} does not replace that activation: use another site."
        )
