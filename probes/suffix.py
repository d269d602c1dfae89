"""Running the late layers and positions of many patched runs at once, on one unpatched run's keys and values.

Streams here are ``[d_model, position, cell, episode]``. A small head's attention is then a few long elementwise
products across the episodes, which a CPU does several times faster than a tiny matrix product for each. The cells
also share the earlier positions' keys and values by broadcasting, without a copy.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from probes.engine import Engine, Stream, Trace

Packed = Float[Tensor, "d_model position cell episode"]


class Job(NamedTuple):
    cell: int
    stage: int
    """Twice the layer to resume at, plus one if its attention is done."""
    stream: Stream
    """From the first position that the patch changes."""


class SuffixRunner:
    """Whatever enters the stream is centred first, if the norm would do that, so that the norm has only to scale."""

    def __init__(self, engine: Engine, base: Trace) -> None:
        self.engine, centre = engine, engine.norm.centre
        self.past = [torch.stack([layer["k"], layer["v"]]).permute(0, 3, 4, 1, 2).contiguous() for layer in base]
        self.qkv = [(each.W_QKV.mT.flatten(0, 1), each.b_QKV.reshape(-1, 1)) for each in engine.attention]
        self.attention_out = [
            (centre(each.W_O.flatten(0, 1)).T, centre(each.b_O)[:, None]) for each in engine.attention
        ]
        self.mlp_out = [(centre(each.W_out).T, centre(each.b_out)[:, None]) for each in engine.mlps]

    def __call__(self, jobs: list[Job]) -> Float[Tensor, "cell episode d_model"]:
        """Runs jobs of one length to the end. Each joins at its own stage, so they must come in that order."""
        engine, (length, episodes, width) = self.engine, jobs[0].stream.shape
        stream, last = jobs[0].stream.new_empty(width, length, 0, episodes), 2 * engine.layers
        for stage in range(jobs[0].stage, last + 1):
            if joining := [job.stream[-stream.shape[1] :] for job in jobs if job.stage == stage]:
                stream = torch.cat(
                    [stream, engine.norm.centre(torch.stack(joining)).permute(3, 1, 0, 2)], dim=2
                ).contiguous()
            layer = stage // 2
            if stage % 2 == 0 and stage < last:
                stream = self._attend(layer, stream)
            elif stage % 2 and engine.mlps:
                before = _affine(engine.mlps[layer].W_in.T, engine.mlps[layer].b_in[:, None], self._normed(stream))
                _add(stream, *self.mlp_out[layer], engine.activation(before))
        return stream[:, -1].permute(1, 2, 0)

    def _normed(self, stream: Packed) -> Float[Tensor, "d_model row"]:
        flat, norm = stream.flatten(1), self.engine.norm
        return flat * flat.square().mean(dim=0).add_(norm.eps).rsqrt_() if norm.kind else flat

    def _attend(self, layer: int, stream: Packed) -> Float[Tensor, "d_model kept cell episode"]:
        heads, d_head, positions, _ = self.past[layer].shape[1:]
        q, k, v = _affine(*self.qkv[layer], self._normed(stream)).view(3, heads, d_head, *stream.shape[1:])
        early = positions - stream.shape[1]
        if layer == self.engine.layers - 1:
            q, stream = q[:, :, -1:], stream[:, -1:].contiguous()
        past_k, past_v = self.past[layer][:, :, :, :early, None]
        first = positions - q.shape[2]
        scores = self.engine.mask[:, first:, None, None].expand(heads, -1, *q.shape[2:]).contiguous()
        for part, keys in ((scores[:, :early], past_k), (scores[:, early:], k)):
            for key, query in zip(keys[:, :, :, None].unbind(1), q[:, :, None].unbind(1), strict=True):
                part.addcmul_(key, query)
        pattern, z = scores.softmax(dim=1)[:, :, None], torch.zeros_like(q, memory_format=torch.contiguous_format)
        for at, value in enumerate([*past_v[:, :, :, None].unbind(2), *v[:, :, :, None].unbind(2)]):
            later = slice(max(at - first, 0), None)
            z[:, :, later].addcmul_(pattern[:, at, :, later], value)
        _add(stream, *self.attention_out[layer], z.view(heads * d_head, -1))
        return stream


def _affine(
    weight: Float[Tensor, "out k"], bias: Float[Tensor, "out 1"], x: Float[Tensor, "k row"]
) -> Float[Tensor, "out row"]:
    return (weight @ x).add_(bias)


def _add(
    stream: Packed, weight: Float[Tensor, "d_model k"], bias: Float[Tensor, "d_model 1"], x: Float[Tensor, "k row"]
) -> None:
    stream.view(len(stream), -1).add_(bias).addmm_(weight, x)
