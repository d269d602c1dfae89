"""A pre-norm Transformer, run from its weights, so that a run can resume at any layer and position.

It is only trusted with a model whose structure it knows, and whose logits it has just reproduced.
"""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from probes.backends.weights.attention import Stream
from probes.backends.weights.block import Block, Sites
from probes.backends.weights.known import require_known
from probes.core.checks import Model, Unsupported, agree, check_precision
from probes.core.layers import weight_and_bias
from probes.core.metrics import Metric
from probes.core.model_facts import norm_of
from probes.core.modes import full_precision
from probes.core.rotary import Rotary
from probes.core.running import first_stream, run
from probes.core.weights import Norm

Trace = list[Sites]

_ALWAYS_KEPT = ("resid_pre", "k", "v", "resid_mid", "resid_post")
_NOT_PLAIN = (
    "The fast method needs a pre-norm Transformer with added or rotary positions and plain causal attention, and this "
    "model's logits are not those of one: leave method out."
)
_ROWS_OF_LOGITS = 128


class WeightsModel:
    @torch.no_grad()
    def __init__(self, model: Model, specimen: Int[Tensor, "episode position"]) -> None:
        """Raises ``Unsupported`` unless it computes what the model does. Later episodes may not be longer."""
        length = specimen.shape[1]
        check_precision(model)
        require_known(model, length)
        self.model = model
        self.norm = Norm.of(model)
        self.final = norm_of(model, model, "ln_final")[:2]
        self.W_U, self.b_U = weight_and_bias(model, "U")
        mask = self.W_U.new_full((length, length), -math.inf).tril(-1)
        rotary = Rotary.up_to(model, length, model.cfg.d_head)
        self.blocks = [Block(model, layer, mask, rotary) for layer in range(len(model.blocks))]
        if {block.W_O.shape for block in self.blocks} != {(model.cfg.n_heads, model.cfg.d_head, len(self.W_U))}:
            raise Unsupported(_NOT_PLAIN)
        with full_precision():
            if not agree(self.logits(end_of(self.trace(specimen))[-1]), run(model, specimen)):
                raise Unsupported(_NOT_PLAIN)

    def embed(self, tokens: Int[Tensor, "episode position"]) -> Stream:
        return first_stream(self.model, tokens).detach().transpose(0, 1).contiguous()

    def trace(self, tokens: Int[Tensor, "episode position"], keep: tuple[str, ...] = ()) -> Trace:
        """A whole run. It keeps the streams, keys and values, and whichever other sites ``keep`` names."""
        stream = self.embed(tokens)
        trace = []
        for block in self.blocks:
            sites = block.run(stream)
            trace.append({name: value for name, value in sites.items() if name in (*_ALWAYS_KEPT, *keep)})
            stream = sites["resid_post"]
        return trace

    def logits(self, last: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch output"]:
        return F.linear(self.norm(last, *self.final), self.W_U.T, self.b_U)

    def logits_at(self, metric: Metric, end: Stream) -> Float[Tensor, "row output"]:
        return self.logits(_rows(metric, end))

    def measure(
        self, metric: Metric, ends: Float[Tensor, "cell late episode d_model"]
    ) -> Float[Tensor, "cell episode"]:
        """The metric, from the last stream at the late positions. A difference of logits reads two columns of W_U."""
        rows = _rows(metric, ends)
        if not metric.paired:
            packs = rows.split(max(1, _ROWS_OF_LOGITS // rows.shape[1]))
            return torch.stack([metric(cell) for pack in packs for cell in self.logits(pack)])
        right, wrong = metric.targets.unbind(dim=1)
        direction = self.W_U.T[right] - self.W_U.T[wrong]
        difference = torch.linalg.vecdot(self.norm(rows, *self.final), direction) + self.b_U[right] - self.b_U[wrong]
        return metric.of_difference(difference)

    def outcome(self, metric: Metric, end: Stream) -> Float[Tensor, " episode"]:
        return self.measure(metric, end[None])[0]


def _rows(metric: Metric, end: Float[Tensor, "*cell late episode d_model"]) -> Float[Tensor, "*cell row d_model"]:
    if metric.at is None:
        return end[..., -1, :, :]
    return end.transpose(-3, -2)[..., metric.at[:, -end.shape[-3] :], :]


def end_of(trace: Trace) -> Stream:
    return trace[-1]["resid_post"]
