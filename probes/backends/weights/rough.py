"""The same Transformer in bfloat16, for a search. It can bear the noise, since what it finds is tested in float32."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from probes.backends.weights.attention import Stream
from probes.backends.weights.forward import WeightsModel, end_of
from probes.core.metrics import Metric
from probes.core.modes import is_faster_rough

_MOST_NOISE = 0.005
"""The KL divergence that rounding may cause, as a share of that between a prompt and its counterfactual."""


class RoughModel(WeightsModel):
    """Its streams are in bfloat16, and its logits and metrics in float32."""

    def __init__(self, exact: WeightsModel) -> None:
        vars(self).update(vars(exact))
        self.blocks = [block.to(torch.bfloat16) for block in exact.blocks]
        # What all logits share can be ten times their spread, and would leave few digits for that.
        self._shared = self.W_U.mean(dim=1, keepdim=True)
        self._centred = (self.W_U - self._shared).T.bfloat16().contiguous()

    def embed(self, tokens: Int[Tensor, "episode position"]) -> Stream:
        return super().embed(tokens).bfloat16()

    def logits(self, last: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch output"]:
        normed = self.norm(last.float(), *self.final)
        return F.linear(normed.bfloat16(), self._centred) + (normed @ self._shared + self.b_U)

    def outcome(self, metric: Metric, end: Stream) -> Float[Tensor, " episode"]:
        return super().outcome(metric, end.float())


@torch.no_grad()
def rough_if_harmless(exact: WeightsModel, specimen: Int[Tensor, "2 position"]) -> WeightsModel:
    """The model in bfloat16, if this CPU is faster at that and the rounding is small beside the counterfactual."""
    if not is_faster_rough(exact.W_U):
        return exact
    rough = RoughModel(exact)
    right, rounded = (each.logits(end_of(each.trace(specimen))[-1]).log_softmax(dim=1) for each in (exact, rough))
    noise = F.kl_div(rounded, right, reduction="sum", log_target=True)
    signal = F.kl_div(right.flip(0), right, reduction="sum", log_target=True)
    return rough if 0 <= noise < _MOST_NOISE * signal else exact
