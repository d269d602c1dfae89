"""Rotary positions: each pair of a query's or key's dimensions turns by an angle that grows with its position."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.core.checks import Model, Unsupported, holds
from probes.core.structure import wrapped_config


class Rotary(NamedTuple):
    """A pair is two neighbouring dimensions if ``adjacent``, and otherwise one from each half of those that turn."""

    cos: Float[Tensor, "position pair"]
    sin: Float[Tensor, "position pair"]
    adjacent: bool

    @classmethod
    def at_length(cls, model: Model, length: int, d_head: int, layer: int | None = None) -> "Rotary | None":
        """For prompts of just this length. From the model's own table if it has one, since many rescale it.

        Gemma 3 has a table for each kind of layer, and so needs the ``layer``.
        """
        cfg = model.cfg
        if getattr(cfg, "positional_embedding_type", None) != "rotary":
            return None
        like = next(model.parameters())
        positions = torch.arange(length, device=like.device)
        adjacent = bool(getattr(cfg, "rotary_adjacent_pairs", False))
        if (table := getattr(model, "rotary_emb", None)) is None:
            width = getattr(cfg, "rotary_dim", None) or d_head
            frequencies = getattr(cfg, "rotary_base", 10_000) ** (-torch.arange(0, width, 2).to(like) / width)
            angles = positions.to(like)[:, None] * frequencies
            return cls(angles.cos(), angles.sin(), adjacent)
        config = wrapped_config(model)
        kind = config.layer_types[layer] if layer is not None and getattr(config, "layer_types", None) else None
        options = {"layer_type": kind} if kind in (getattr(config, "rope_parameters", None) or {}) else {}
        try:
            angles = table(like, positions[None], **options)
            cos, sin = (part.reshape(length, -1).chunk(2, dim=1)[0] for part in angles)
        except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
            raise Unsupported("This model has no one table of rotary angles: use patch_activations.") from error
        return cls(cos, sin, adjacent)

    @classmethod
    def up_to(cls, model: Model, length: int, d_head: int) -> "Rotary | None":
        """For prompts of this length and all shorter ones."""
        long = cls.at_length(model, length, d_head)
        short = cls.at_length(model, min(2, length), d_head)
        if long and short and not holds((short.sin - long.sin[:2]).abs() < 1e-6):
            raise Unsupported("This model's rotary angles depend on the prompt's length: leave method out.")
        return long

    def select(self, positions: Int[Tensor, " row"]) -> "Rotary":
        """The table for a tensor whose rows stand at these positions."""
        return self._replace(cos=self.cos[positions], sin=self.sin[positions])

    def __call__(self, x: Float[Tensor, "late *batch d_head"], first: int) -> Float[Tensor, "late *batch d_head"]:
        """``x`` begins at position ``first``."""
        cos, sin = (part[first : first + len(x), *[None] * (x.ndim - 2)] for part in (self.cos, self.sin))
        turning = x[..., : 2 * cos.shape[-1]]
        still = x[..., 2 * cos.shape[-1] :]
        a, b = (turning[..., ::2], turning[..., 1::2]) if self.adjacent else turning.chunk(2, dim=-1)
        turned = [(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)]
        return torch.cat([torch.stack(turned, dim=-1).flatten(-2), still] if self.adjacent else [*turned, still], -1)
