"""Edges in a model with a norm after its attention, as in EAP-IG (Hanna et al., 2024).

A head's edge runs through that norm. So each input hears the norm of its own sum of the layer's heads, in which those
with an edge to it have changed. All edges then give the clean run and none the counterfactual, and a head that lies on
no path changes nothing.

    heard = norm(base + Σ weight × change) − norm(base)

That is a weighted sum of the base and the changes again, once the norm's scale is known. The scale follows from their
products with each other, so no such sum is ever made.
"""

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from probes.backends.edge_sums import EdgeSums, Wiring
from probes.core.sublayers import AfterSublayer


class NormedSums(EdgeSums):
    by_token = True

    def __init__(
        self, wiring: Wiring, embedding_change: Float[Tensor, "position episode d_model"], layers: int
    ) -> None:
        self._layers = list[tuple[slice, Float[Tensor, "token slot slot"], float]]()
        super().__init__(wiring, embedding_change, spare_slots=layers)

    def write_heads(
        self,
        sources: list[int],
        changes: Float[Tensor, "position episode source d_model"],
        base: Float[Tensor, "position episode d_model"],
        after: AfterSublayer,
    ) -> None:
        """The ``base`` is the whole layer's output before the norm. It takes the slot after the heads'."""
        parts = torch.cat([changes, base[:, :, None]], dim=2)
        centred = after.norm.centre(parts).flatten(0, 1)
        slots = self.write([*sources, sources[-1]], after.linear(parts))
        self._layers.append((slots, centred @ centred.mT / base.shape[-1], after.norm.eps))

    def carried(self, weights: Float[Tensor, "token input slot"]) -> Float[Tensor, "token input slot"]:
        carried = weights.clone()
        for slots, products, eps in self._layers:
            if slots.stop > weights.shape[2]:
                break
            heads = weights[:, :, slots.start : slots.stop - 1]
            mixed = torch.nn.functional.pad(heads, (0, 1), value=1.0)
            squares = einsum(mixed, products, mixed, "token input a, token a b, token input b -> token input")
            factor = (squares.clamp(min=0)[..., None] + eps).rsqrt()
            usual = (products[:, -1:, -1:] + eps).rsqrt()
            carried[:, :, slots] = torch.cat([heads * factor, factor - usual], dim=2)
        return carried
