"""Patching edges and paths from the weights, which skips all that a change cannot reach.

It leaves out the positions before the first token that differs, and the heads and MLPs that hear no change.
"""

from collections.abc import Iterator
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from probes.backends.edge_sums import EdgeSums, Wiring
from probes.backends.paired_runs import End, Measure, PairedRuns, Receivers, Stream, take
from probes.backends.weights.block import after
from probes.backends.weights.forward import WeightsModel
from probes.core.contrast import Sides
from probes.core.readers import Reader, readers

_LATE = ("resid_pre", "resid_mid", "q", "z")
"""The sites that are kept only from the first position that differs."""


class RunsFromWeights(PairedRuns):
    def __init__(self, engine: WeightsModel, sides: Sides) -> None:
        self.engine = engine
        self.readers = readers(engine.model)
        self.W_O = [block.W_O for block in engine.blocks]
        self.base = []
        self.source = []
        first = min(_first_difference(sides), sides.base.shape[1] - sides.base_metric.reach)
        base = engine.embed(sides.base)
        source = engine.embed(sides.source)[first:]
        for block in engine.blocks:
            old = block.run(base)
            new = block.run(source, old)
            base = old["resid_post"]
            source = new["resid_post"]
            old, new = sides.lined_up(old, new)
            late = {site: old[site][first:].clone() if first else old[site] for site in _LATE}
            mlp_out = old["resid_post"][first:] - late["resid_mid"]
            self.base.append(late | {"k": old["k"], "v": old["v"], "mlp_out": mlp_out})
            self.source.append({"z": new["z"], "mlp_out": new["resid_post"] - new["resid_mid"]})
            if block is engine.blocks[0]:
                self.source[0]["resid_pre"] = new["resid_pre"]
        base = old["resid_post"]
        source = new["resid_post"]
        self.base[-1]["resid_post"] = base[first:]
        self.metric, other = sides.metrics(
            partial(engine.logits_at, sides.base_metric, base), partial(engine.logits_at, sides.base_metric, source)
        )
        self.base_end = base
        self.source_end = source
        self.base_value = self.measure(base)
        self.source_value = engine.outcome(other, source)

    def logits(self, end: End) -> Float[Tensor, "row output"]:
        return self.engine.logits_at(self.metric, end)

    def measure(self, end: End) -> Float[Tensor, " episode"]:
        return self.engine.outcome(self.metric, end)

    def patch_edges(self, wiring: Wiring) -> End:
        sums = EdgeSums(wiring, self.embedding_change)
        for reader in self.readers[:-1]:
            inputs, values = sums.read(reader, self.stream_at(reader))
            if inputs and reader.kind == "mlp":
                output = self.engine.blocks[reader.layer].mlp_output(values[:, 0])
                sums.write(list(reader.outputs), self.change(reader, output))
            elif heads := self.heads_of(inputs):
                z = self._attend(reader, heads, self.base[reader.layer], inputs, values)
                sums.write([reader.outputs[head] for head in heads], self.change(reader, z, heads))
        return sums.read(self.readers[-1], self.stream_at(self.readers[-1]))[1][:, 0]

    def patch_path(self, change: Stream, receivers: Receivers, answering: Bool[Tensor, "whole episode"] | None) -> End:
        start = min(receivers, key=lambda reader: reader.inputs.start)
        entering = self.stream_at(start)
        stream = self.base[start.layer]["resid_mid"] if start.kind == "mlp" else entering
        for reader in self.readers[self.readers.index(start) : -1]:
            block = self.engine.blocks[reader.layer]
            inputs = receivers.get(reader, [])
            entering = block.mlp_input(entering, stream) if reader.kind == "mlp" else stream
            heard = entering + change[-len(stream) :] if inputs else entering
            if reader.kind == "mlp":
                stream = stream + self.restore(reader, inputs, block.mlp_output(heard), answering)
                continue
            normed = block.norm(stream)
            old = self.base[reader.layer]
            parts = {name: after(old[name], block.attention.project(at, normed)) for at, name in enumerate("qkv")}
            values = heard[:, None].expand(-1, len(inputs), -1, -1)
            z = self._attend(reader, list(range(len(block.W_O))), parts, inputs, values)
            kept = slice(-self.metric.reach if block is self.engine.blocks[-1] else 0, None)
            stream = block.add_heads(self.restore(reader, inputs, z[kept], answering), stream[kept])
        return stream + change[-len(stream) :] if self.readers[-1] in receivers else stream

    def gradients(self, share: float, measure: Measure) -> Iterator[Float[Tensor, "position episode input d_model"]]:
        """Giving every head its own copy of the stream would multiply the passes' cost. So they stop at q, k and v,
        and the last step, back through one head's projection and the norm, is taken here by hand."""
        engine = self.engine
        inputs = []
        watched = []
        with torch.enable_grad():
            stream = self.base[0]["resid_pre"].lerp(self.source[0]["resid_pre"], share).requires_grad_()
            for block, past in zip(engine.blocks, self.base, strict=True):
                inputs.append(stream.detach())
                sites = block.run(stream, past)
                watched += [sites[name] for name in ("q", "k", "v", "mlp_in") if name in sites]
                stream = sites["resid_post"]
            found = iter(torch.autograd.grad(measure(stream).sum(), [*watched, stream]))
        for block, stream in zip(engine.blocks, inputs, strict=True):
            weights = block.attention.weights
            at_heads = torch.cat([next(found) for _ in "qkv"], dim=2).div_(engine.norm.scale(stream)[..., None])
            gradient = (at_heads.flatten(0, 1).transpose(0, 1) @ weights.per_head.flatten(0, 1).mT).transpose(0, 1)
            if engine.norm.kind:
                direction = engine.norm(stream).flatten(0, 1)[:, None]
                gradient.addcmul_(gradient @ direction.mT, direction, value=-1 / stream.shape[-1])
            yield gradient.unflatten(0, stream.shape[:2])
            if block.mlp is not None:
                yield next(found)[:, :, None]
        yield next(found)[:, :, None]

    def _attend(
        self,
        reader: Reader,
        heads: list[int],
        parts: dict[str, Tensor],
        inputs: list[int],
        values: Float[Tensor, "position input episode d_model"],
    ) -> Float[Tensor, "position episode head d_head"]:
        """The ``z`` of some heads, from the q, k and v in ``parts``, but with ``values`` at some of their inputs."""
        attention = self.engine.blocks[reader.layer].attention
        weights = attention.weights
        q, k, v = qkv = [take(parts[name], 2, heads).clone() for name in "qkv"]
        if inputs:
            normed = self.engine.norm(values.transpose(0, 1)).flatten(1, 2)
            bias = take(weights.b_QKV.view(3 * attention.heads, 1, -1), 0, inputs)
            fresh = torch.baddbmm(bias, normed, take(weights.per_head.flatten(0, 1).mT, 0, inputs).mT)
            fresh = fresh.unflatten(1, (len(values), -1)).permute(1, 2, 0, 3)
            for part, target in enumerate(qkv):
                if own := [at for at, index in enumerate(inputs) if index // attention.heads == part]:
                    places = [heads.index(inputs[at] % attention.heads) for at in own]
                    target[-len(values) :, :, places] = fresh[:, :, own[0] : own[-1] + 1]
        return attention.attend(q, k, v)


def _first_difference(sides: Sides) -> int:
    """Looking would make an accelerator wait, and costs it more than the arithmetic saved."""
    if not sides.base.is_cpu or sides.partners is not None:
        return 0
    return int((sides.base == sides.source).all(dim=0)[:-1].cumprod(dim=0).sum())
