"""Scoring every edge by gradients, and really patching sets of edges.

TransformerLens's ``attribution_patch`` and ``faithfulness`` are the references for both.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.checks import Model, ProbeError, check_count, check_differentiable, checked_tokens
from probes.fast.edge_patcher import EdgePatcher, mlp_output, readers
from probes.fast.engine import Engine, Stream, Trace
from probes.graph import Edges, Graph
from probes.metrics import Metric
from probes.modes import probe
from probes.moments import Mean
from probes.result import Result
from probes.running import batches, progress

Changes = Float[Tensor, "position episode source d_model"]
_KEEP = ("z",)


@probe
def attribute_edges(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode 2"],
    graph: Graph | None = None,
    *,
    steps: int = 5,
    batch_size: int | None = None,
) -> Result:
    """An estimate, for every edge, of the logit difference gained by making it clean.

    It is the source's clean output less its corrupt one, times the gradient at the destination's input. The gradient
    is the mean over the midpoints of ``steps`` equal parts of the line from the corrupt embeddings to the clean.
    ``steps=0`` takes it on the corrupt run, which is plain attribution patching. The axes are the graph's.
    """
    clean = checked_tokens(model, clean_tokens)
    corrupt = checked_tokens(model, corrupt_tokens, like=clean)
    metric = Metric.checked("logit_diff", model, answers, len(clean))
    check_differentiable(model)
    check_count("steps", steps, least=0)
    graph = graph or Graph.of(model, clean.shape[1])
    graph.check(model, clean.shape[1])
    engine, parts = Engine(model, clean, corrupt), batches(clean, batch_size)
    means = [(Mean(), rows, columns) for rows, columns in readers(engine)]
    ends = Mean()
    with progress("Attributing edges", len(parts)) as advance:
        for rows in parts:
            clean_run, corrupt_run = engine.trace(clean[rows], _KEEP), engine.trace(corrupt[rows], _KEEP)
            changes = _changes(engine, clean_run, corrupt_run)
            start, end = corrupt_run[0]["resid_pre"], clean_run[0]["resid_pre"]
            points = [start.lerp(end, (step + 0.5) / steps) for step in range(steps)] or [start]
            gradients = list(_gradients(engine, points[0], metric[rows]))
            for point in points[1:]:
                for total, gradient in zip(gradients, _gradients(engine, point, metric[rows]), strict=True):
                    total += gradient
            weights = graph.groups.to(changes.dtype) / len(points)
            for (mean, sources, _), gradient in zip(means, gradients, strict=True):
                scores = gradient.flatten(0, 1) @ changes[:, :, sources].flatten(0, 1).mT
                grouped = (weights @ scores.view(len(start), -1)).view(len(weights), -1, *scores.shape[1:])
                mean.add(grouped.permute(3, 2, 0, 1))
            ends.add(torch.stack([engine.outcome(metric[rows], run) for run in (clean_run, corrupt_run)]))
            advance(1)
    table = ends.value.new_zeros(3, *graph.exists.shape)
    for mean, sources, destinations in means:
        part = mean.result("", {})
        table[:, sources, destinations] = torch.stack([part.values, part.low, part.high])
    values, low, high = table.masked_fill(~graph.exists, torch.nan)
    baselines = {"clean": ends.value[0], "corrupt": ends.value[1]}
    return Result("estimated logit difference", graph.axes, values, low, high, len(clean), baselines)


def _changes(engine: Engine, new: Trace, old: Trace) -> Changes:
    changes = [(new[0]["resid_pre"] - old[0]["resid_pre"])[:, :, None]]
    for layer in range(engine.layers):
        changes.append(torch.einsum("pehd,hdm->pehm", new[layer]["z"] - old[layer]["z"], engine.attention[layer].W_O))
        if engine.mlps:
            changes.append((mlp_output(new[layer]) - mlp_output(old[layer]))[:, :, None])
    return torch.cat(changes, dim=2)


def _gradients(
    engine: Engine, stream: Stream, metric: Metric
) -> Iterator[Float[Tensor, "position episode input d_model"]]:
    """The gradient at each of ``readers``.

    Giving every head its own copy of the stream would multiply the passes' cost. So they stop at q, k and v, and the
    last step, back through one head's projection and the norm, is taken here by hand.
    """
    with torch.enable_grad():
        stream, inputs, watched = stream.clone().requires_grad_(), [], []
        for layer in range(engine.layers):
            inputs.append((engine.norm(stream.detach()), engine.norm.scale(stream.detach())))
            sites = engine.block(layer, stream)
            watched += [sites[name] for name in ("q", "k", "v", "mlp_in") if name in sites]
            stream = sites["resid_post"]
        found = iter(torch.autograd.grad(engine.measure(metric, stream[-1:]).sum(), [*watched, stream]))
    for weights, (normed, scale) in zip(engine.attention, inputs, strict=True):
        at_heads = torch.cat([next(found) for _ in "qkv"], dim=2).div_(scale[..., None]).flatten(0, 1)
        gradient = (at_heads.transpose(0, 1) @ weights.per_head.flatten(0, 1).mT).transpose(0, 1)
        if engine.norm.kind:
            direction = normed.flatten(0, 1)[:, None]
            gradient.addcmul_(gradient @ direction.mT, direction, value=-1 / normed.shape[-1])
        yield gradient.unflatten(0, normed.shape[:2])
        if engine.mlps:
            yield next(found)[:, :, None]
    yield next(found)[:, :, None]


@probe
def patch_edges(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode 2"],
    graph: Graph,
    circuits: dict[str, Edges],
    *,
    normalize: bool = True,
    batch_size: int | None = None,
) -> Result:
    """The faithfulness of each named circuit: the logit difference with every edge outside it really patched.

    Normalised, 0 is the corrupt run and 1 the clean. The axis is circuit.
    """
    if not circuits:
        raise ProbeError("There is no circuit to patch: give at least one.")
    return EdgePatcher(model, clean_tokens, corrupt_tokens, answers, graph, batch_size)(
        dict(circuits.items()), normalize
    )
