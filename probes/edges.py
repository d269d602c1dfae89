"""Scoring every edge by gradients, and really patching sets of edges.

TransformerLens's ``attribution_patch`` and ``faithfulness`` are the references for both.
"""

from collections.abc import Iterator
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.checks import Model, ProbeError, check_count, checked_tokens
from probes.engine import Engine, Heads, Stream, Trace
from probes.graph import Edges, Graph
from probes.metrics import Metric
from probes.moments import Mean, Patched
from probes.result import Result
from probes.running import batches, progress

Changes = Float[Tensor, "position episode source d_model"]
_KEEP = ("z",)


def attribute_edges(
    model: Model,
    clean_tokens: Int[Tensor, "episode position"],
    corrupt_tokens: Int[Tensor, "episode position"],
    answers: Int[Tensor, "episode 2"],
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
    check_count("steps", steps, least=0)
    graph = graph or Graph.of(model, clean.shape[1])
    graph.check(model, clean.shape[1])
    engine, parts = Engine(model, clean, corrupt), batches(clean, batch_size)
    readers = [(Mean(), rows, columns) for rows, columns in _readers(engine)]
    ends = Mean()
    with torch.no_grad(), progress("Attributing edges", len(parts)) as advance:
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
            for (mean, sources, _), gradient in zip(readers, gradients, strict=True):
                scores = gradient.flatten(0, 1) @ changes[:, :, sources].flatten(0, 1).mT
                grouped = (weights @ scores.view(len(start), -1)).view(len(weights), -1, *scores.shape[1:])
                mean.add(grouped.permute(3, 2, 0, 1))
            ends.add(torch.stack([engine.outcome(metric[rows], run) for run in (clean_run, corrupt_run)]))
            advance(1)
    table = ends.value.new_zeros(3, *graph.exists.shape)
    for mean, sources, destinations in readers:
        part = mean.result("", {})
        table[:, sources, destinations] = torch.stack([part.values, part.low, part.high])
    values, low, high = table.masked_fill(~graph.exists, torch.nan)
    baselines = {"clean": ends.value[0], "corrupt": ends.value[1]}
    return Result("estimated logit difference", graph.axes, values, low, high, len(clean), baselines)


def _readers(engine: Engine) -> Iterator[tuple[slice, slice]]:
    """For each attention, each MLP and the logits, in order: the sources that it reads, and its destinations."""
    sources, at = 1, 0
    for _ in range(engine.layers):
        yield slice(sources), slice(at, at := at + 3 * engine.heads)
        sources += engine.heads
        if engine.mlps:
            yield slice(sources), slice(at, at := at + 1)
            sources += 1
    yield slice(sources), slice(at, at + 1)


def _head_changes(engine: Engine, layer: int, change: Heads) -> Float[Tensor, "position episode head d_model"]:
    return torch.einsum("pehd,hdm->pehm", change, engine.attention[layer].W_O)


def _mlp_output(layer: dict[str, Tensor]) -> Stream:
    return layer["resid_post"] - layer["resid_mid"]


def _changes(engine: Engine, new: Trace, old: Trace) -> Changes:
    changes = [(new[0]["resid_pre"] - old[0]["resid_pre"])[:, :, None]]
    for layer in range(engine.layers):
        changes.append(_head_changes(engine, layer, new[layer]["z"] - old[layer]["z"]))
        if engine.mlps:
            changes.append((_mlp_output(new[layer]) - _mlp_output(old[layer]))[:, :, None])
    return torch.cat(changes, dim=2)


def _gradients(
    engine: Engine, stream: Stream, metric: Metric
) -> Iterator[Float[Tensor, "position episode input d_model"]]:
    """The gradient at each of ``_readers``.

    Giving every head its own copy of the stream would multiply the passes' cost. So they stop at q, k and v, and the
    last step, back through one head's projection and the norm, is taken here by hand.
    """
    with torch.enable_grad():
        stream, inputs, watched = stream.clone().requires_grad_(), [], []
        for layer in range(engine.layers):
            normed = engine.norm(stream)
            inputs.append((normed.detach(), engine.norm.scale(stream.detach())))
            q, k, v = map(partial(engine.project, layer, normed=normed), range(3))
            stream = engine.write(layer, engine.mix(engine.pattern(q, k), v), stream)
            watched += [q, k, v]
            if engine.mlps:
                watched.append(branch := stream.view_as(stream))
                stream = engine.add_mlp(layer, stream, engine.neurons(layer, branch))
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


class EdgePatcher:
    """Runs the clean episodes with every edge outside a circuit carrying its source's corrupt output."""

    def __init__(
        self, model: Model, clean: Tensor, corrupt: Tensor, answers: Tensor, graph: Graph, batch_size: int | None
    ) -> None:
        self.clean = checked_tokens(model, clean)
        self.corrupt = checked_tokens(model, corrupt, like=self.clean)
        self.metric = Metric.checked("logit_diff", model, answers, len(clean))
        graph.check(model, clean.shape[1])
        self.graph, self.engine = graph, Engine(model, self.clean, self.corrupt)
        self.parts = batches(self.clean, batch_size)

    @torch.no_grad()
    def __call__(self, circuits: dict[object, Edges], normalize: bool = True) -> Result:
        for circuit in circuits.values():
            if (
                not isinstance(circuit, Tensor)
                or circuit.shape != self.graph.exists.shape
                or circuit.dtype != torch.bool
            ):
                raise ProbeError("A circuit must be a boolean mask over the graph's axes: make one with graph.mask.")
        engine, gathered = self.engine, Patched(normalize)
        with progress("Patching edges", len(circuits) * len(self.parts)) as advance:
            for rows in self.parts:
                clean_run, corrupt_run = engine.trace(self.clean[rows]), engine.trace(self.corrupt[rows], _KEEP)
                metric, ends = self.metric[rows], []
                for circuit in circuits.values():
                    ends.append(self._run(clean_run[0]["resid_pre"], corrupt_run, circuit))
                    advance(1)
                values = engine.measure(metric, torch.stack(ends))
                gathered.add(values, engine.outcome(metric, corrupt_run), engine.outcome(metric, clean_run))
        return gathered.result(self.metric.quantity, {"circuit": list(circuits)})

    @torch.enable_grad()
    def reliance(self, circuit: Edges) -> Float[Tensor, "source destination group"]:
        """To first order, the logit difference that this circuit would lose with each of its edges."""
        engine, weights = self.engine, circuit.to(self.engine.W_U.dtype).requires_grad_()
        total = torch.zeros_like(weights)
        for rows in self.parts:
            end = self._run(engine.embed(self.clean[rows]), engine.trace(self.corrupt[rows], _KEEP), weights)
            total += torch.autograd.grad(engine.measure(self.metric[rows], end[None]).sum(), weights)[0]
        return total / len(self.clean)

    def _run(self, embedding: Stream, corrupt: Trace, circuit: Tensor) -> Float[Tensor, "episode d_model"]:
        engine, (length, episodes, width) = self.engine, embedding.shape
        kept = torch.einsum("sdg,gp->pds", circuit.to(embedding), self.graph.groups.to(embedding)).contiguous()
        changes = embedding.new_empty(length, len(circuit), episodes, width)
        changes[:, 0] = embedding - corrupt[0]["resid_pre"]
        readers = _readers(engine)

        def read(stream: Stream) -> tuple[int, Float[Tensor, "position input episode d_model"]]:
            """Where the next reader's output goes, and its inputs: the corrupt stream plus the kept changes."""
            sources, destinations = next(readers)
            earlier = changes[:, sources].flatten(2)
            # Later layers write into `changes`, which a backward pass would object to.
            earlier = earlier.clone() if kept.requires_grad else earlier
            summed = torch.baddbmm(stream.flatten(1)[:, None], kept[:, destinations, sources], earlier)
            return sources.stop, summed.view(length, -1, episodes, width)

        for layer, (old, weights) in enumerate(zip(corrupt, engine.attention, strict=True)):
            at, inputs = read(old["resid_pre"])
            qkv = torch.einsum("piem,imd->peid", engine.norm(inputs), weights.per_head.flatten(0, 1))
            q, k, v = (qkv + weights.b_QKV.view(qkv.shape[2:])).chunk(3, dim=2)
            z = engine.mix(engine.pattern(q, k), v)
            changes[:, at : at + engine.heads] = _head_changes(engine, layer, z - old["z"]).transpose(1, 2)
            if engine.mlps:
                at, inputs = read(old["resid_mid"])
                changes[:, at] = engine.add_mlp(layer, inputs[:, 0]) - inputs[:, 0] - _mlp_output(old)
        return read(corrupt[-1]["resid_post"])[1][-1, 0]


def patch_edges(
    model: Model,
    clean_tokens: Int[Tensor, "episode position"],
    corrupt_tokens: Int[Tensor, "episode position"],
    answers: Int[Tensor, "episode 2"],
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
