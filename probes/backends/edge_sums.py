"""Each input's sum over its incoming edges: how far each source's output has changed, times the edge's weight.

Stacking the changes anew for each reader would cost more than the model does, and autograd would keep every stack. So
they lie in one buffer and their gradients in another, and a dummy scalar keeps the backward steps in order.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from probes.core.readers import Reader


@dataclass
class _Buffers:
    changes: Float[Tensor, "position slot flat"]
    gradients: Float[Tensor, "position slot flat"] | None


class EdgeSums:
    """``weights`` says how much of its source's change each edge carries. It is 0 wherever ``links`` is false."""

    def __init__(
        self,
        weights: Float[Tensor, "source destination group"],
        links: Bool[np.ndarray, "source destination"],
        groups: Float[Tensor, "group position"],
        embedding_change: Float[Tensor, "position episode d_model"],
    ) -> None:
        self._weights = weights
        self._links = links
        self._groups = groups
        self._written = list[int]()
        positions, episodes, width = embedding_change.shape
        changes = embedding_change.new_empty(positions, max(1, links.any(axis=1).sum()), episodes * width)
        self._buffers = _Buffers(changes, torch.zeros_like(changes) if weights.requires_grad else None)
        self._turn = weights.new_zeros(())
        self.write([0], embedding_change[:, :, None])

    def read(
        self, reader: Reader, stream: Float[Tensor, "position episode d_model"]
    ) -> tuple[list[int], Float[Tensor, "position input episode d_model"]]:
        """The reader's inputs that hear a change, and for each the ``stream`` with those changes added."""
        heard = [source for source in self._written if source < reader.sources]
        inputs = np.flatnonzero(self._links[heard, reader.inputs.start : reader.inputs.stop].any(axis=0)).tolist()
        if not inputs:
            return [], stream[:, None]
        rows, columns = (torch.tensor(at, device=stream.device) for at in (heard, inputs))
        weights = self._weights[rows[:, None], reader.inputs.start + columns] @ self._groups
        self._turn, summed = _Read.apply(self._turn, weights.permute(2, 1, 0).contiguous(), stream, self._buffers)
        return inputs, summed.unflatten(2, stream.shape[1:])

    def write(self, sources: list[int], changes: Float[Tensor, "position episode source d_model"]) -> None:
        slots = slice(len(self._written), len(self._written) + len(sources))
        self._turn = _Write.apply(self._turn, changes.transpose(1, 2), slots, self._buffers)
        self._written += sources


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: Tensor, weights: Tensor, stream: Tensor, buffers: _Buffers) -> tuple[Tensor, Tensor]:
        ctx.buffers = buffers
        ctx.save_for_backward(weights)
        return turn.clone(), torch.baddbmm(stream.flatten(1)[:, None], weights, buffers.changes[:, : weights.shape[2]])

    @staticmethod
    def backward(ctx: Any, turn: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        [weights] = ctx.saved_tensors
        ctx.buffers.gradients[:, : weights.shape[2]].baddbmm_(weights.mT, gradient)
        return turn, gradient @ ctx.buffers.changes[:, : weights.shape[2]].mT, None, None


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
