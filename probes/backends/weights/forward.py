"""A pre-norm Transformer, run from its weights, so that a run can resume at any layer and position.

Streams here are ``[position, episode, d_model]``. Later positions are then one contiguous block, and attention can
read q, k and v where they lie. It is only trusted with a model whose logits it has just reproduced.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from probes.backends.weights.rotary import Rotary
from probes.core.checks import Model, Unsupported, check_precision, holds
from probes.core.metrics import Metric
from probes.core.model_facts import has_mlps, is_parallel, key_value_heads, norm_of, weight_and_bias
from probes.core.modes import full_precision
from probes.core.running import first_stream, has_hooks, run
from probes.core.weights import AttentionWeights, MlpWeights, Norm

Stream = Float[Tensor, "position episode d_model"]
Heads = Float[Tensor, "position episode head d_head"]
Pattern = Float[Tensor, "episode_head key query"]
Trace = list[dict[str, Tensor]]
"""For each layer, its activations by site."""

_ALWAYS_KEPT = ("resid_pre", "k", "v", "resid_mid", "resid_post")
_NOT_PLAIN = (
    "The fast method needs a pre-norm Transformer with added or rotary positions and plain causal attention, and this "
    "model's logits are not those of one: leave method out."
)
_ROWS_OF_LOGITS = 128
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)


def _tanh_gelu(x: Tensor) -> Tensor:
    """The same function through a sigmoid, which a CPU computes several times faster than tanh. Overwrites ``x``."""
    if x.requires_grad or not x.is_cpu:
        return F.gelu(x, approximate="tanh")
    return x.mul_(torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=0.044715 * _GELU_LINEAR).mul_(x).sigmoid_())


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _tanh_gelu),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


class WeightsModel:
    @torch.no_grad()
    def __init__(self, model: Model, specimen: Int[Tensor, "episode position"]) -> None:
        """Raises ``Unsupported`` unless it computes what the model does. Later episodes may not be longer."""
        check_precision(model)
        if has_hooks(model):
            raise Unsupported("The fast method runs from the weights, and would miss the model's hooks: leave it out.")
        self.model, self.norm, self.parallel = model, Norm.of(model), is_parallel(model)
        self.attention = [AttentionWeights.of(model, block) for block in model.blocks]
        self.mlps = [MlpWeights.of(model, block) for block in model.blocks] if has_mlps(model) else []
        self.layers, self.heads = len(self.attention), len(self.attention[0].W_O)
        self.activation = _ACTIVATIONS.get(getattr(model.cfg, "act_fn", None) or "gelu_new", _tanh_gelu)
        self.W_U, self.b_U = weight_and_bias(model, "U")
        self.final = norm_of(model, model, "ln_final")[:2]
        if len(self.W_U) != self.attention[0].W_O.shape[-1] or len({each.W_O.shape for each in self.attention}) > 1:
            raise Unsupported(_NOT_PLAIN)
        self.sharing = self.heads // key_value_heads(model)
        self.rotary = Rotary.of(model, specimen.shape[1], self.attention[0].W_O.shape[1])
        self.mask = self.W_U.new_full((specimen.shape[1],) * 2, -math.inf).tril(-1)
        with full_precision():
            theirs, ours = run(model, specimen), self.logits(end_of(self.trace(specimen))[-1])
        if not holds((ours - theirs).abs() <= 1e-4 * theirs.abs().amax().clamp(min=1)):
            raise Unsupported(_NOT_PLAIN)

    def embed(self, tokens: Int[Tensor, "episode position"]) -> Stream:
        return first_stream(self.model, tokens).detach().transpose(0, 1).contiguous()

    def project(self, layer: int, part: int, normed: Stream) -> Heads:
        """Queries, keys or values, for ``part`` 0, 1 or 2."""
        weights = self.attention[layer]
        flat = torch.addmm(weights.b_QKV[part], normed.flatten(0, 1), weights.W_QKV[part])
        return flat.view(*normed.shape[:2], self.heads, -1)

    def shared_keys_and_values(self, layer: int, normed: Stream) -> tuple[Tensor, ...]:
        """Once for each group of heads that shares them."""
        weights = self.attention[layer]
        W, b = weights.per_head[1:, :: self.sharing].mT, weights.b_QKV.view(3, self.heads, -1)[1:, :: self.sharing]
        return F.linear(normed, W.flatten(0, 2), b.flatten()).unflatten(2, b.shape).unbind(2)

    def pattern(self, q: Tensor, k: Heads) -> Pattern:
        """``q`` may hold only the last positions. Keys come first: a CPU's softmax is slow on a short last axis."""
        if self.rotary:
            q, k = self.rotary(q, len(k) - len(q)), self.rotary(k, 0)
        keys, queries = k.flatten(1, 2).transpose(0, 1), q.flatten(1, 2).permute(1, 2, 0)
        return torch.baddbmm(self.mask[: len(k), len(k) - len(q) : len(k)], keys, queries).softmax(dim=1)

    def mix(self, pattern: Pattern, v: Heads) -> Float[Tensor, "query episode head d_head"]:
        z = torch.bmm(v.flatten(1, 2).permute(1, 2, 0), pattern)
        return z.view(-1, z.shape[-1]).T.contiguous().view(-1, *v.shape[1:])

    def write(self, layer: int, z: Heads, onto: Stream) -> Stream:
        """``onto`` plus the attention's output."""
        weights = self.attention[layer]
        return _add_product(onto + weights.b_O, z.flatten(2), weights.W_O.flatten(0, 1))

    def neurons(self, layer: int, stream: Stream) -> Float[Tensor, "position episode d_mlp"]:
        mlp = self.mlps[layer]
        normed = self.norm(stream, mlp.gain, mlp.shift)
        inner = F.linear(normed, mlp.W_in.T, mlp.b_in)
        if mlp.gate is None:
            return self.activation(inner)
        return self.activation(F.linear(normed, mlp.gate[0].T, mlp.gate[1])) * inner

    def add_mlp(self, layer: int, stream: Stream, neurons: Tensor | None = None) -> Stream:
        if not self.mlps:
            return stream
        neurons = self.neurons(layer, stream) if neurons is None else neurons
        return _add_product(stream + self.mlps[layer].b_out, neurons, self.mlps[layer].W_out)

    def block(self, layer: int, stream: Stream, past: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """One layer's activations by site. A stream of late positions takes earlier keys and values from ``past``.

        Queries and keys are those before any rotation. ``resid_mid`` is the stream plus the attention's output, also
        in a parallel block, whose MLP does not read it.
        """
        normed = self.norm(stream)
        q, k, v = (self.project(layer, part, normed) for part in range(3))
        keys, values = (k, v) if past is None else (after(past["k"], k), after(past["v"], v))
        z = self.mix(pattern := self.pattern(q, keys), values)
        mid = self.write(layer, z, stream)
        sites = {"resid_pre": stream, "q": q, "k": k, "v": v, "pattern": pattern, "z": z, "resid_mid": mid}
        if self.mlps:
            # A view, so that a gradient can be taken at the MLP's input apart from the stream.
            sites["mlp_in"] = (stream if self.parallel else mid).view_as(mid)
            sites["neuron"] = self.neurons(layer, sites["mlp_in"])
        return sites | {"resid_post": self.add_mlp(layer, mid, sites.get("neuron"))}

    def trace(self, tokens: Int[Tensor, "episode position"], keep: tuple[str, ...] = ()) -> Trace:
        """A whole run. It keeps the streams, keys and values, and whichever other sites ``keep`` names."""
        stream, trace = self.embed(tokens), []
        for layer in range(self.layers):
            sites = self.block(layer, stream)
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


def after(whole: Tensor, late: Tensor) -> Tensor:
    """``whole``, with ``late`` in place of its last positions."""
    return late if len(late) == len(whole) else torch.cat([whole[: -len(late)], late])


def _add_product(fresh: Stream, left: Float[Tensor, "position episode k"], right: Float[Tensor, "k d_model"]) -> Stream:
    """Adds ``left @ right`` into a tensor that nothing else holds."""
    return fresh.flatten(0, 1).addmm_(left.flatten(0, 1), right).view_as(fresh)
