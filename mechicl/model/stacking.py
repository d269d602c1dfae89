"""All layers' weights of one kind as one tensor, which can be written to."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


def joined(parts: Sequence[Tensor]) -> Float[Tensor, " element"]:
    """The parts end to end, in memory that they share with the result. Gradients reach them as through ``cat``."""
    first = parts[0]
    # What stands in for a weight, under pruning or a functional call, has no memory that a write could reach.
    if first.is_meta or not all(part.is_leaf for part in parts) or torch._C._are_functorch_transforms_active():
        return torch.cat([part.flatten() for part in parts])
    if not _adjacent(parts):
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            whole = torch.cat([part.flatten() for part in parts])
            for part, piece in zip(parts, whole.split([part.numel() for part in parts]), strict=True):
                part.data = piece.view_as(part)
    return _Alias.apply(*parts)


def _adjacent(parts: Sequence[Tensor]) -> bool:
    home, offset = parts[0].untyped_storage().data_ptr(), parts[0].storage_offset()
    for part in parts:
        if (part.untyped_storage().data_ptr(), part.storage_offset()) != (home, offset) or not part.is_contiguous():
            return False
        offset += part.numel()
    return True


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        first, ctx.shapes = parts[0], [part.shape for part in parts]
        size = sum(part.numel() for part in parts)
        return first.new_empty(0).set_(first.untyped_storage(), first.storage_offset(), (size,), (1,))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        pieces = gradient.split([shape.numel() for shape in ctx.shapes])
        return tuple(piece.reshape(shape) for piece, shape in zip(pieces, ctx.shapes, strict=True))
