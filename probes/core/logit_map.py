"""What a model makes of its output layer's values: Granite scales them, and Gemma 2 puts a soft cap on them."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from probes.core.checks import Model, holds
from probes.core.structure import wrapped_config


class LogitMap(NamedTuple):
    """A ``cap`` of 0 is none."""

    scale: float = 1.0
    cap: float = 0.0

    @classmethod
    def measured(
        cls, model: Model, linear: Float[Tensor, "row output"], real: Float[Tensor, "row output"]
    ) -> "LogitMap | None":
        """The one that turns ``linear`` into ``real``, if any does. Each family keeps its scale under another name."""
        cap = soft_cap(model)
        uncapped = cap * torch.atanh(real / cap) if cap else real
        # Near the cap, rounding has lost what a logit was.
        telling = real.abs() < 0.99 * (cap or torch.inf)
        scale = (uncapped * linear).where(telling, 0).sum() / linear.square().where(telling, 0).sum()
        found = cls(float(scale), cap)
        largest = real.where(real.isfinite(), 0).abs().amax()
        return found if holds((found(linear) - real).abs() <= 1e-3 * largest) else None

    def __call__(self, linear: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        scaled = self.scale * linear
        return self.cap * torch.tanh(scaled / self.cap) if self.cap else scaled


def soft_cap(model: Model) -> float:
    return max(0.0, getattr(model.cfg, "output_logits_soft_cap", None) or 0.0)


def scales_logits(model: Model) -> bool:
    return any(getattr(wrapped_config(model), key, 1) not in (1, None) for key in ("logit_scale", "logits_scaling"))
