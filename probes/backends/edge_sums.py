"""Each input's sum over its incoming edges: how far each source's output has changed, times the edge's weight.

Stacking the changes anew for each reader would cost more than the model does, and autograd would keep every stack. So
they lie in one buffer and their gradients in another, and a dummy scalar keeps the backward steps in order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from probes.core.readers import Reader

_DENSEST = 0.2
_SHORTEST = 4096
"""For vectors of this length, a matrix product is slower than edge by edge if it has a smaller share of edges."""


class Wiring(NamedTuple):
    """``weights`` says how much of its source's change each edge carries. It is 0 wherever ``links`` is false."""

    weights: Float[Tensor, "source destination group"]
    links: Bool[np.ndarray, "source destination"]
    groups: Float[Tensor, "group position"]


@dataclass
class _Buffers:
    """A part is some tokens that have the same weights: all of them, those of one position, or one alone."""

    changes: Float[Tensor, "part slot flat"]
    gradients: Float[Tensor, "part slot flat"] | None


class EdgeSums:
    by_token = False

    def __init__(
        self, wiring: Wiring, embedding_change: Float[Tensor, "position episode d_model"], spare_slots: int = 0
    ) -> None:
        weights, links, groups = wiring
        self._weights = weights
        self._links = links
        self._groups = groups if len(groups) > 1 else groups[:, :1]
        if self.by_token:
            self._groups = groups.repeat_interleave(embedding_change.shape[1], dim=1)
        self._written = list[int]()
        parts = self._groups.shape[1]
        slots = max(1, links.any(axis=1).sum()) + spare_slots
        changes = embedding_change.new_empty(parts, slots, embedding_change.numel() // parts)
        self._buffers = _Buffers(changes, torch.zeros_like(changes) if weights.requires_grad else None)
        self._turn = weights.new_zeros(())
        self.write([0], embedding_change[:, :, None])

    def read(
        self, reader: Reader, stream: Float[Tensor, "position episode d_model"]
    ) -> tuple[list[int], Float[Tensor, "position input episode d_model"]]:
        """The reader's inputs that hear a change, and for each the ``stream`` with those changes added."""
        heard = [source for source in self._written if source < reader.sources]
        links = self._links[heard, reader.inputs.start : reader.inputs.stop].T
        inputs = np.flatnonzero(links.any(axis=1)).tolist()
        if not inputs:
            return [], stream[:, None]
        rows, columns = (torch.tensor(at, device=stream.device) for at in (heard, inputs))
        weights = self._weights[rows[:, None], reader.inputs.start + columns] @ self._groups
        by_part = self.carried(weights.permute(2, 1, 0)).contiguous()
        flat = stream.reshape(len(by_part), 1, -1)
        few = len(inputs) == 1 or links[inputs].mean() < _DENSEST
        if few and stream.is_cpu and len(flat) == 1 and flat.shape[2] >= _SHORTEST and not self.by_token:
            edges = torch.from_numpy(links[inputs]).nonzero().T.contiguous()
            self._turn, summed = _ReadFew.apply(self._turn, by_part[0, *edges], edges, flat, self._buffers)
        else:
            self._turn, summed = _Read.apply(self._turn, by_part, flat, self._buffers)
        by_token = summed.unflatten(2, (-1, stream.shape[2])).transpose(1, 2).flatten(0, 1)
        return inputs, by_token.unflatten(0, stream.shape[:2]).transpose(1, 2)

    def carried(self, weights: Float[Tensor, "part input slot"]) -> Float[Tensor, "part input slot"]:
        """How much of each slot an input gets, given its edges' weights."""
        return weights

    def write(self, sources: list[int], changes: Float[Tensor, "position episode source d_model"]) -> slice:
        slots = slice(len(self._written), len(self._written) + len(sources))
        by_part = changes.flatten(0, 1).unflatten(0, (len(self._buffers.changes), -1)).transpose(1, 2)
        self._turn = _Write.apply(self._turn, by_part, slots, self._buffers)
        self._written += sources
        return slots


def _add_products(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """In place, part by part. In bfloat16, a batched product would first copy its slice of a buffer."""
    if total.dtype != torch.bfloat16:
        return total.baddbmm_(left, right)
    for part, *factors in zip(total, left, right, strict=True):
        part.addmm_(*factors)
    return total


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: Tensor, weights: Tensor, stream: Tensor, buffers: _Buffers) -> tuple[Tensor, Tensor]:
        ctx.buffers = buffers
        ctx.save_for_backward(weights)
        summed = stream.repeat(1, weights.shape[1], 1)
        return turn.clone(), _add_products(summed, weights, buffers.changes[:, : weights.shape[2]])

    @staticmethod
    def backward(ctx: Any, turn: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        [weights] = ctx.saved_tensors
        _add_products(ctx.buffers.gradients[:, : weights.shape[2]], weights.mT, gradient)
        heard = ctx.buffers.changes[:, : weights.shape[2]]
        return turn, _add_products(torch.zeros_like(weights), gradient, heard.mT), None, None


class _ReadFew(torch.autograd.Function):
    """`_Read` for one part, edge by edge. ``edges`` has their inputs, which ascend, and their slots."""

    @staticmethod
    def forward(
        ctx: Any, turn: Tensor, weights: Tensor, edges: Tensor, stream: Tensor, buffers: _Buffers
    ) -> tuple[Tensor, Tensor]:
        ctx.buffers = buffers
        ctx.save_for_backward(weights, edges)
        inputs, slots = edges
        return turn.clone(), _sums(weights, buffers.changes[0], slots, inputs).add_(stream[0])[None]

    @staticmethod
    def backward(ctx: Any, turn: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        weights, (inputs, slots) = ctx.saved_tensors
        gradient = gradient[0].contiguous()
        by_slot = slots.argsort()
        sums = _sums(weights[by_slot], gradient, inputs[by_slot], slots[by_slot])
        ctx.buffers.gradients[0].index_add_(0, slots.unique(), sums)
        # Each edge's product of its input's gradient and its source's change.
        products = torch.ops.aten._embedding_bag_per_sample_weights_backward
        return turn, products(gradient, ctx.buffers.changes[0], slots, _starts(inputs), inputs, 0), None, None, None


def _sums(weights: Tensor, vectors: Tensor, terms: Tensor, targets: Tensor) -> Float[Tensor, "target flat"]:
    """For each of the ``targets``, which ascend, the weighted sum of the vectors that its ``terms`` name."""
    return F.embedding_bag(terms, vectors, _starts(targets), mode="sum", per_sample_weights=weights)


def _starts(ascending: Tensor) -> Tensor:
    return torch.searchsorted(ascending, ascending.unique())


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: Tensor, changes: Tensor, slots: slice, buffers: _Buffers) -> Tensor:
        ctx.buffers = buffers
        ctx.slots = slots
        ctx.shape = changes.shape
        buffers.changes[:, slots].view_as(changes).copy_(changes)
        return turn.clone()

    @staticmethod
    def backward(ctx: Any, turn: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return turn, ctx.buffers.gradients[:, ctx.slots].view(ctx.shape), None, None
