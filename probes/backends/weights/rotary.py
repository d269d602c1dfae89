"""Rotary positions: each pair of a query's or key's dimensions turns by an angle that grows with its position."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from probes.core.checks import Model, Unsupported, holds


class Rotary(NamedTuple):
    """A pair is two neighbouring dimensions if ``adjacent``, and otherwise one from each half of those that turn."""

    cos: Float[Tensor, "position pair"]
    sin: Float[Tensor, "position pair"]
    adjacent: bool

    @classmethod
    def of(cls, model: Model, length: int, d_head: int) -> "Rotary | None":
        """From the model's own table if it has one, since many rescale their frequencies."""
        cfg, like = model.cfg, next(model.parameters())
        if getattr(cfg, "positional_embedding_type", None) != "rotary":
            return None
        positions, adjacent = torch.arange(length, device=like.device), getattr(cfg, "rotary_adjacent_pairs", False)
        if (table := getattr(model, "rotary_emb", None)) is None:
            width, base = getattr(cfg, "rotary_dim", None) or d_head, getattr(cfg, "rotary_base", 10_000)
            angles = positions.to(like)[:, None] * base ** (-torch.arange(0, width, 2).to(like) / width)
            return cls(angles.cos(), angles.sin(), bool(adjacent))
        try:
            cos, sin = (part.reshape(length, -1).chunk(2, dim=1)[0] for part in table(like, positions[None]))
            short = table(like, positions[None, :2])[1].reshape(min(2, length), -1).chunk(2, dim=1)[0]
        except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
            raise Unsupported("The fast method needs one table of rotary angles: leave method out.") from error
        if not holds((short - sin[:2]).abs() < 1e-6):
            raise Unsupported("This model's rotary angles depend on the prompt's length: leave method out.")
        return cls(cos, sin, bool(adjacent))

    def __call__(self, x: Float[Tensor, "late *batch d_head"], first: int) -> Float[Tensor, "late *batch d_head"]:
        """``x`` begins at position ``first``."""
        cos, sin = (part[first : first + len(x), *[None] * (x.ndim - 2)] for part in (self.cos, self.sin))
        turning, still = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
        a, b = (turning[..., ::2], turning[..., 1::2]) if self.adjacent else turning.chunk(2, dim=-1)
        turned = [(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)]
        return torch.cat([torch.stack(turned, dim=-1).flatten(-2), still] if self.adjacent else [*turned, still], -1)
