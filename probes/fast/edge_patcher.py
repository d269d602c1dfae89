"""Really patching a set of edges. TransformerLens's ``faithfulness`` is its reference."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from probes.checks import Model, ProbeError, checked_tokens
from probes.fast.engine import Engine, Stream, Trace
from probes.graph import Edges, Graph
from probes.metrics import Metric
from probes.moments import Patched
from probes.result import Result
from probes.running import batches, progress

_MOST_KEPT_BYTES = 500 * 10**6


def readers(engine: Engine) -> Iterator[tuple[slice, slice]]:
    """For each attention, each MLP and the logits, in order: the sources that it reads, and its destinations."""
    sources, at = 1, 0
    for _ in range(engine.layers):
        yield slice(sources), slice(at, at := at + 3 * engine.heads)
        sources += engine.heads
        if engine.mlps:
            yield slice(sources), slice(at, at := at + 1)
            sources += 1
    yield slice(sources), slice(at, at + 1)


def mlp_output(layer: dict[str, Tensor]) -> Stream:
    return layer["resid_post"] - layer["resid_mid"]


class _Runs(NamedTuple):
    """Of one batch: the clean embeddings less the corrupt, the corrupt run, and the metric of both runs."""

    change: Stream
    corrupt: Trace
    base: Tensor
    source: Tensor


class EdgePatcher:
    """Runs the clean episodes with every edge outside a circuit carrying its source's corrupt output.

    Only what hears a changed source is computed again, so the cost follows the circuit's size and not the model's.
    """

    def __init__(
        self, model: Model, clean: Tensor, corrupt: Tensor, answers: Tensor, graph: Graph, batch_size: int | None
    ) -> None:
        self.clean = checked_tokens(model, clean)
        self.corrupt = checked_tokens(model, corrupt, like=self.clean)
        self.metric = Metric.checked("logit_diff", model, answers, len(clean))
        graph.check(model, clean.shape[1])
        self.graph, self.engine = graph, Engine(model, self.clean, self.corrupt)
        self.parts = batches(self.clean, batch_size)
        self._kept: dict[int, _Runs] = {}

    @torch.no_grad()
    def _runs(self, rows: slice) -> _Runs:
        """A search patches the same episodes many times, so the first batches' runs are kept."""
        if rows.start in self._kept:
            return self._kept[rows.start]
        engine, metric = self.engine, self.metric[rows]
        clean, corrupt = engine.trace(self.clean[rows]), engine.trace(self.corrupt[rows], ("q", "z"))
        change = clean[0]["resid_pre"] - corrupt[0]["resid_pre"]
        runs = _Runs(change, corrupt, engine.outcome(metric, corrupt), engine.outcome(metric, clean))
        if (len(self._kept) + 1) * sum(x.nbytes for layer in corrupt for x in layer.values()) < _MOST_KEPT_BYTES:
            self._kept[rows.start] = runs
        return runs

    @torch.no_grad()
    def __call__(self, circuits: dict[object, Edges], normalize: bool = True) -> Result:
        for circuit in circuits.values():
            is_mask = isinstance(circuit, Tensor) and circuit.dtype == torch.bool
            if not is_mask or circuit.shape != self.graph.exists.shape:
                raise ProbeError("A circuit must be a boolean mask over the graph's axes: make one with graph.mask.")
        engine, gathered = self.engine, Patched(normalize)
        with progress("Patching edges", len(circuits) * len(self.parts)) as advance:
            for rows in self.parts:
                runs, ends = self._runs(rows), []
                for circuit in circuits.values():
                    ends.append(self._run(runs, circuit))
                    advance(1)
                gathered.add(engine.measure(self.metric[rows], torch.stack(ends)), runs.base, runs.source)
        return gathered.result(self.metric.quantity, {"circuit": list(circuits)})

    @torch.enable_grad()
    def reliance(self, circuit: Edges) -> Float[Tensor, "source destination group"]:
        """To first order, the logit difference that this circuit would lose with each of its edges."""
        engine, weights = self.engine, circuit.to(self.engine.W_U.dtype).requires_grad_()
        total = torch.zeros_like(weights)
        for rows in self.parts:
            end = self._run(self._runs(rows), weights)
            if end.requires_grad:
                total += torch.autograd.grad(engine.measure(self.metric[rows], end[None]).sum(), weights)[0]
        return total / len(self.clean)

    def _run(self, runs: _Runs, circuit: Tensor) -> Float[Tensor, "episode d_model"]:
        engine, changes, order = self.engine, {0: runs.change}, readers(self.engine)
        groups = self.graph.groups.to(runs.change)
        # Looking would make an accelerator wait, so there every edge counts as present.
        present: Any = (
            circuit.detach().numpy().any(axis=2) if circuit.is_cpu else np.ones(circuit.shape[:2], dtype=bool)
        )

        def read(stream: Stream) -> tuple[int, list[int], Float[Tensor, "position input episode d_model"]]:
            """The next reader's first source, its inputs that hear a change, and their values."""
            sources, destinations = next(order)
            links = {source: present[source, destinations].nonzero()[0].tolist() for source in changes}
            heard, inputs = [source for source in links if links[source]], sorted(set().union(*links.values()))
            if not inputs:
                return sources.stop, [], stream[:, None]
            kept = _take(_take(circuit[:, destinations], 0, heard), 1, inputs).to(stream) @ groups
            earlier = torch.stack([changes[source] for source in heard], dim=1).flatten(2)
            summed = torch.baddbmm(stream.flatten(1)[:, None], kept.permute(2, 1, 0).contiguous(), earlier)
            return sources.stop, inputs, summed.unflatten(2, stream.shape[1:])

        for layer, (old, weights) in enumerate(zip(runs.corrupt, engine.attention, strict=True)):
            first, inputs, values = read(old["resid_pre"])
            if heads := sorted({index % engine.heads for index in inputs}):
                new = torch.einsum(
                    "piem,imd->peid", engine.norm(values), _take(weights.per_head.flatten(0, 1), 0, inputs)
                )
                new = new + _take(weights.b_QKV.view(3 * engine.heads, -1), 0, inputs)
                fresh = dict(zip(inputs, new.unbind(dim=2), strict=True))
                q, k, v = (
                    torch.stack([fresh.get(part * engine.heads + head, old[name][:, :, head]) for head in heads], dim=2)
                    for part, name in enumerate("qkv")
                )
                z = engine.mix(engine.pattern(q, k), v).unbind(dim=2)
                for head, mixed in zip(heads, z, strict=True):
                    changes[first + head] = (mixed - old["z"][:, :, head]) @ weights.W_O[head]
            if engine.mlps:
                first, inputs, values = read(old["resid_mid"])
                if inputs:
                    changes[first] = engine.add_mlp(layer, values[:, 0]) - values[:, 0] - mlp_output(old)
        return read(runs.corrupt[-1]["resid_post"])[2][-1, 0]


def _take(x: Tensor, dim: int, indices: list[int]) -> Tensor:
    return x.index_select(dim, torch.tensor(indices, device=x.device))
