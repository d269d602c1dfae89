"""Activation patching's fast path. The file of this name in ``hooks/`` is its reference.

A patch changes nothing below its layer or before its position. So each cell becomes a change to the stream, and the
run resumes there, on the unpatched run's keys and values. Cells that resume at one position share a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from probes.backends.weights.forward import Stream, Trace, WeightsModel, after, end_of
from probes.backends.weights.resumed_attention import ResumedAttention
from probes.core.contrast import Sides, Sweep
from probes.core.sites import SITES, Cell

_ROWS_PER_PACK, _WIDTH_OF_PACK = 12_000, 64
"""A wider model's packs have fewer rows, down to an eighth as many."""
_OUTPUTS = {"attn_out": ("resid_pre", "resid_mid"), "mlp_out": ("resid_mid", "resid_post")}

Change = tuple[int, Stream, int, Stream]
"""The stage after a patch, the unpatched stream there, and a position with the change from there on."""


class _Job(NamedTuple):
    cell: int
    stage: int
    """Twice the layer to resume at, plus one if its attention is done."""
    stream: Stream
    """From the first position that the patch changes."""


def patch_cells(
    engine: WeightsModel, sides: Sides, site: str, cells: list[Cell], advance: Callable[[int], Any]
) -> Sweep:
    keep = ("q", "pattern", "z") if site in ("q", "k", "v", "pattern") else (site,)
    base, source = engine.trace(sides.base, keep), engine.trace(sides.source, keep)
    return sweep(engine, sides, base, source, _changes(engine, base, source, site, cells), len(cells), advance)


def sweep(
    engine: WeightsModel,
    sides: Sides,
    base: Trace,
    source: Trace,
    changes: Iterable[Change],
    cells: int,
    advance: Callable[[int], Any],
) -> Sweep:
    """The metric after each of the ``changes``, which must come in the order of their stages."""
    metric, other = sides.metrics(
        *(partial(engine.logits_at, sides.base_metric, end_of(run)) for run in (base, source))
    )
    end, attention, reach = end_of(base), ResumedAttention(engine, base), metric.reach
    values = (unpatched := engine.outcome(metric, end)).repeat(cells, 1)
    limit = _ROWS_PER_PACK * (min(1, max(1 / 8, _WIDTH_OF_PACK / end.shape[-1])) if values.is_cpu else 16)
    waiting: dict[int, list[_Job]] = defaultdict(list)

    def flush(jobs: list[_Job]) -> None:
        ends = _finish(engine, attention, jobs, reach).unflatten(1, (len(jobs), -1))
        ends = after(end[-reach:, None].expand(-1, len(jobs), -1, -1), ends).transpose(0, 1)
        for job, row in zip(jobs, engine.measure(metric, ends), strict=True):
            values[job.cell] = row
        advance(len(jobs))
        jobs.clear()

    for index, (stage, stream, offset, change) in enumerate(changes):
        first = _first_changed(change)
        # Past the last attention, only the measured positions reach the logits.
        heard = len(stream) - reach if stage >= 2 * engine.layers - 1 else 0
        if first is None or offset + len(change) <= heard:
            advance(1)
            continue
        start = max(heard, offset + first)
        patched = stream[start:].clone()
        patched[: offset + len(change) - start] += change[start - offset :]
        jobs = waiting[start]
        jobs.append(_Job(index, stage, patched))
        if (len(jobs) + 1) * patched.shape[:2].numel() > limit:
            flush(jobs)
    for jobs in filter(None, waiting.values()):
        flush(jobs)
    return values, unpatched, engine.outcome(other, end_of(source))


def _finish(
    engine: WeightsModel, attention: ResumedAttention, jobs: list[_Job], reach: int
) -> Float[Tensor, "late run d_model"]:
    """Runs jobs of one length to the end. Each joins at its own stage, so they must come in that order."""
    stream, last = jobs[0].stream[:, :0], 2 * engine.layers
    for stage in range(jobs[0].stage, last + 1):
        if joining := [job.stream[-len(stream) :] for job in jobs if job.stage == stage]:
            stream = torch.cat([stream, *joining], dim=1)
        if stage % 2:
            stream = stream if engine.parallel else engine.add_mlp(stage // 2, stream)
        elif stage < last:
            entering, stream = stream, attention.add(stage // 2, stream, reach if stage == last - 2 else len(stream))
            if engine.parallel and engine.mlps:
                stream = engine.add_mlp(stage // 2, stream, engine.neurons(stage // 2, entering[-len(stream) :]))
    return stream[-reach:]


def _first_changed(change: Stream) -> int | None:
    """Looking would make an accelerator wait, and costs it more than the arithmetic saved."""
    if not change.is_cpu:
        return 0
    changed = change.flatten(1).abs().amax(dim=1).nonzero()
    return int(changed[0]) if len(changed) else None


def landing(engine: WeightsModel, site: str, layer: int) -> tuple[str, int]:
    """Where a change at this site first reaches the stream, and the stage that follows."""
    point = {"attn_out": "resid_mid", "mlp_out": "resid_post", "neuron": "resid_post"}.get(site, site)
    point = "resid_mid" if SITES[site].unit == "head" else point
    point = "resid_post" if engine.parallel and point == "resid_mid" else point
    return point, 2 * layer + ("resid_pre", "resid_mid", "resid_post").index(point)


def read(trace: Trace, site: str, layer: int, at: slice = slice(None)) -> Tensor:
    """An activation at some positions. A sublayer's output is what it adds to the stream."""
    if site in _OUTPUTS:
        entering, leaving = _OUTPUTS[site]
        return trace[layer][leaving][at] - trace[layer][entering][at]
    return trace[layer][site][at]


def _changes(engine: WeightsModel, base: Trace, source: Trace, site: str, cells: list[Cell]) -> Iterator[Change]:
    for (layer, position), group in groupby(cells, key=lambda cell: cell[:2]):
        old, new = base[layer], source[layer]
        at, offset = Cell(layer, position, None).where[0], position or 0
        point, stage = landing(engine, site, layer)
        if SITES[site].unit == "head":
            z = new["z"][at] if site == "z" else _redo(engine, old, new, site, at)[offset:]
            heads = z - old["z"][offset : offset + len(z)]
            W_O, sharing = engine.attention[layer].W_O, engine.sharing if site in ("k", "v") else 1
            for cell in group:
                own = slice((cell.unit or 0) * sharing, ((cell.unit or 0) + 1) * sharing)
                yield stage, old[point], offset, heads[:, :, own].flatten(2) @ W_O[own].flatten(0, 1)
        elif site == "neuron":
            neurons = new[site][at] - old[site][at]
            for cell in group:
                yield stage, old[point], offset, neurons[:, :, cell.unit, None] * engine.mlps[layer].W_out[cell.unit]
        else:
            yield stage, old[point], offset, read(source, site, layer, at) - read(base, site, layer, at)


def _redo(engine: WeightsModel, old: dict[str, Tensor], new: dict[str, Tensor], site: str, at: slice) -> Tensor:
    """Every head's z with its own q, k, v or pattern patched. Heads do not interact, so one pass serves them all."""
    parts = old | {site: old[site].clone()}
    where = (..., at) if site == "pattern" else at
    parts[site][where] = new[site][where]
    pattern = engine.pattern(parts["q"], parts["k"]) if site in ("q", "k") else parts["pattern"]
    return engine.mix(pattern, parts["v"])
