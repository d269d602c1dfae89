"""Activation patching's fast path. The file of this name in ``hooks/`` is its reference.

A patch changes nothing below its layer or before its position. So each cell becomes a change to the stream, and the
run resumes there, on the unpatched run's keys and values. Cells that resume at one position share a batch.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from probes.backends.weights.attention import Attention, Stream
from probes.backends.weights.block import Block, Sites, after
from probes.backends.weights.forward import Trace, WeightsModel, end_of
from probes.core.contrast import Patches, Sides, Sweep
from probes.core.progress import counted
from probes.core.sites import SITES

_ROWS_PER_PACK = 12_000
_WIDTH_OF_PACK = 64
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


def patch_cells(engine: WeightsModel, sides: Sides, patches: Patches) -> Sweep:
    keep = ("q", "pattern", "z") if patches.site in ("q", "k", "v", "pattern") else (patches.site,)
    base, source = traces(engine, sides, keep)
    if patches.means is not None:
        source = [sites | {"z": mean.expand_as(sites["z"])} for sites, mean in zip(source, patches.means, strict=True)]
    return sweep(engine, sides, base, source, _changes(engine, base, source, patches), len(patches.cells))


def traces(engine: WeightsModel, sides: Sides, keep: tuple[str, ...]) -> tuple[Trace, Trace]:
    """The base's, and the source's at the same positions."""
    base = engine.trace(sides.base, keep)
    source = base if sides.source is sides.base else engine.trace(sides.source, keep)
    return base, [sides.lined_up(old, new)[1] for old, new in zip(base, source, strict=True)]


def sweep(
    engine: WeightsModel,
    sides: Sides,
    base: Trace,
    source: Trace,
    changes: Iterable[Change],
    cells: int,
) -> Sweep:
    """The metric after each of the ``changes``, which must come in the order of their stages."""
    end = end_of(base)
    metric, other = sides.metrics(
        partial(engine.logits_at, sides.base_metric, end), partial(engine.logits_at, sides.base_metric, end_of(source))
    )
    reach = metric.reach
    pasts = [block.attention.past(sites["k"], sites["v"]) for block, sites in zip(engine.blocks, base, strict=True)]
    values = (unpatched := engine.outcome(metric, end)).repeat(cells, 1)
    limit = _ROWS_PER_PACK * (min(1, max(1 / 8, _WIDTH_OF_PACK / end.shape[-1])) if values.is_cpu else 16)
    waiting: dict[int, list[_Job]] = defaultdict(list)

    def flush(jobs: list[_Job]) -> None:
        ends = _finish(engine.blocks, pasts, jobs, reach).unflatten(1, (len(jobs), -1))
        ends = after(end[-reach:, None].expand(-1, len(jobs), -1, -1), ends).transpose(0, 1)
        for job, row in zip(jobs, engine.measure(metric, ends), strict=True):
            values[job.cell] = row
        jobs.clear()

    for index, (stage, stream, offset, change) in enumerate(counted(changes, "This batch", cells, nested=True)):
        first = _first_changed(change)
        # Past the last attention, only the measured positions reach the logits.
        heard = len(stream) - reach if stage >= 2 * len(engine.blocks) - 1 else 0
        if first is None or offset + len(change) <= heard:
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
    blocks: list[Block], pasts: list[Tensor], jobs: list[_Job], reach: int
) -> Float[Tensor, "late run d_model"]:
    """Runs jobs of one length to the end. Each joins at its own stage, so they must come in that order."""

    def joined(stage: int, stream: Tensor) -> Tensor:
        joining = [job.stream[-len(stream) :] for job in jobs if job.stage == stage]
        return torch.cat([stream, *joining], dim=1) if joining else stream

    stream = jobs[0].stream[:, :0]
    for layer in range(jobs[0].stage // 2, len(blocks)):
        entering = stream = joined(2 * layer, stream)
        if stream.shape[1]:
            kept = reach if layer == len(blocks) - 1 else len(stream)
            stream = blocks[layer].add_attention(stream, pasts[layer], kept)
        stream = blocks[layer].add_mlp(entering, joined(2 * layer + 1, stream))
    return joined(2 * len(blocks), stream)[-reach:]


def _first_changed(change: Stream) -> int | None:
    """Looking would make an accelerator wait, and costs it more than the arithmetic saved."""
    if not change.is_cpu:
        return 0
    changed = change.flatten(1).abs().amax(dim=1).nonzero()
    return int(changed[0]) if len(changed) else None


def landing(engine: WeightsModel, site: str, layer: int) -> tuple[str, int]:
    """Where a change at this site first reaches the stream, and the stage that follows."""
    point = {"mlp_out": "resid_post", "neuron": "resid_post"}.get(site, site)
    if site == "attn_out" or SITES[site].unit == "head":
        point = engine.blocks[layer].after_attention
    return point, 2 * layer + ("resid_pre", "resid_mid", "resid_post").index(point)


def read(trace: Trace, site: str, layer: int, at: slice = slice(None)) -> Tensor:
    """An activation at some positions. A sublayer's output is what it adds to the stream."""
    if site in _OUTPUTS:
        entering, leaving = _OUTPUTS[site]
        return trace[layer][leaving][at] - trace[layer][entering][at]
    return trace[layer][site][at]


def _changes(engine: WeightsModel, base: Trace, source: Trace, patches: Patches) -> Iterator[Change]:
    site = patches.site
    for first, group in groupby(patches.cells, key=lambda cell: cell._replace(unit=None)):
        layer = first.layer
        block = engine.blocks[layer]
        old = base[layer]
        new = source[layer]
        if patches.masks is not None:
            masked = _OUTPUTS.get(site, (site,))
            new = new | {name: _within(patches.masks[first.mask], name, new[name], old[name]) for name in masked}
        at = first.where[0]
        offset = first.position or 0
        point, stage = landing(engine, site, layer)
        if SITES[site].unit == "head":
            z = new["z"][at] if site == "z" else _redo(block.attention, old, new, site, at)[offset:]
            heads = z - old["z"][offset : offset + len(z)]
            sharing = block.attention.sharing if site in ("k", "v") else 1
            for cell in group:
                own = slice((cell.unit or 0) * sharing, ((cell.unit or 0) + 1) * sharing)
                yield stage, old[point], offset, heads[:, :, own].flatten(2) @ block.W_O[own].flatten(0, 1)
        elif site == "neuron":
            neurons = new[site][at] - old[site][at]
            for cell in group:
                yield stage, old[point], offset, neurons[:, :, cell.unit, None] * block.W_out[cell.unit]
        else:
            yield stage, old[point], offset, read([new], site, 0, at) - read([old], site, 0, at)


def _within(mask: Bool[Tensor, "episode position"], site: str, new: Tensor, old: Tensor) -> Tensor:
    if site == "pattern":
        return new.where(mask.repeat_interleave(len(new) // len(mask), dim=0)[:, None], old)
    return new.where(mask.T.reshape(*new.shape[:2], *[1] * (new.ndim - 2)), old)


def _redo(attention: Attention, old: Sites, new: Sites, site: str, at: slice) -> Tensor:
    """Every head's z with its own q, k, v or pattern patched. Heads do not interact, so one pass serves them all."""
    parts = old | {site: old[site].clone()}
    where = (..., at) if site == "pattern" else at
    parts[site][where] = new[site][where]
    pattern = attention.pattern(parts["q"], parts["k"]) if site in ("q", "k") else parts["pattern"]
    return attention.mix(pattern, parts["v"])
