"""One pre-norm block, from its weights. Every fast probe runs its layers through this."""

import math
from collections.abc import Callable, Generator
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from probes.backends.weights.attention import Attention, Heads, Stream
from probes.core.checks import Model, Unsupported
from probes.core.model_facts import has_mlps, key_value_heads, mlp_stream
from probes.core.rotary import Rotary
from probes.core.weights import AttentionWeights, MlpWeights, Norm

Sites = dict[str, Tensor]
"""One layer's activations, by site."""

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)


def _tanh_gelu(x: Tensor) -> Tensor:
    """The same function through a sigmoid, which a CPU computes several times faster than tanh. Overwrites ``x``."""
    if x.requires_grad or not x.is_cpu or x.dtype == torch.bfloat16:
        return F.gelu(x, approximate="tanh")
    return x.mul_(torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=0.044715 * _GELU_LINEAR).mul_(x).sigmoid_())


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _tanh_gelu),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


class Block:
    def __init__(self, model: Model, layer: int, mask: Float[Tensor, "key query"], rotary: Rotary | None) -> None:
        weights = AttentionWeights.of(model, model.blocks[layer])
        self.norm = Norm.of(model)
        self.attention = Attention(weights, mask, rotary, len(weights.W_O) // key_value_heads(model))
        self.W_O = weights.W_O
        self.mlp = MlpWeights.of(model, model.blocks[layer]) if has_mlps(model) else None
        self._parallel = mlp_stream(model) == "resid_pre"
        if (name := getattr(model.cfg, "act_fn", None) or "gelu_new") not in _ACTIVATIONS:
            raise Unsupported(f"The fast method does not know the activation function {name}: leave method out.")
        self._activation = _ACTIVATIONS[name]

    def to(self, dtype: torch.dtype) -> "Block":
        """A copy that computes in another precision."""
        attention = self.attention
        weights = _cast(attention.weights, dtype)
        rotary = attention.rotary
        if rotary:
            rotary = rotary._replace(cos=rotary.cos.to(dtype), sin=rotary.sin.to(dtype))
        block = copy(self)
        block.attention = Attention(weights, attention.mask.to(dtype), rotary, attention.sharing)
        block.W_O = weights.W_O
        block.mlp = _cast(self.mlp, dtype)
        return block

    @property
    def after_attention(self) -> str:
        """The first stream that holds the attention's output and that something reads."""
        return "resid_post" if self._parallel else "resid_mid"

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        assert self.mlp is not None
        return self.mlp.W_out

    def run(self, stream: Stream, past: Sites | None = None) -> Sites:
        """A stream of late positions takes its earlier keys and values from ``past``.

        Queries and keys are those before any rotation. ``resid_mid`` is the stream plus the attention's output, also
        in a parallel block, whose MLP does not read it.
        """
        normed = self.norm(stream)
        q, k, v = (self.attention.project(part, normed) for part in range(3))
        pattern = self.attention.pattern(q, k if past is None else after(past["k"], k))
        z = self.attention.mix(pattern, v if past is None else after(past["v"], v))
        mid = self.add_heads(z, stream)
        sites = {"resid_pre": stream, "q": q, "k": k, "v": v, "pattern": pattern, "z": z, "resid_mid": mid}
        if self.mlp is None:
            return sites | {"resid_post": mid}
        # A view, so that a gradient can be taken at the MLP's input apart from the stream.
        mlp_in = self.mlp_input(stream, mid).view_as(mid)
        neurons = self.neurons(mlp_in)
        return sites | {"mlp_in": mlp_in, "neuron": neurons, "resid_post": self._add_neurons(neurons, mid)}

    def run_trading(
        self, stream: Stream, traded: Callable[[str, Tensor], Generator[None, None, Tensor]]
    ) -> Generator[None, None, Stream]:
        """`run` as a coroutine, which goes on with what ``traded`` makes of each site's activation."""
        stream = yield from traded("resid_pre", stream)
        normed = self.norm(stream)
        q = yield from traded("q", self.attention.project(0, normed))
        k = yield from traded("k", self.attention.project(1, normed))
        v = yield from traded("v", self.attention.project(2, normed))
        z = self.attention.attend(q, k, v)
        # Every batch waits here at once, so each holds no more than it needs.
        del normed, q, k, v
        mid = self.add_heads((yield from traded("z", z)), stream)
        if self.mlp is None:
            return mid
        neurons = yield from traded("neuron", self.neurons(self.mlp_input(stream, mid)))
        output = F.linear(neurons, self.mlp.W_out.T, self.mlp.b_out)
        del stream, z, neurons
        return mid + (yield from traded("mlp_out", output))

    def add_heads(self, z: Heads, onto: Stream) -> Stream:
        return _add_product(onto + self.attention.weights.b_O, z.flatten(2), self.W_O.flatten(0, 1))

    def add_attention(self, stream: Stream, past: Tensor, kept: int) -> Float[Tensor, "kept episode d_model"]:
        """At up to ``kept`` last positions of runs that resume from a ``past``, as `Attention.past` gives it."""
        kept = min(kept, len(stream))
        return self.add_heads(self.attention.resume(self.norm(stream), past, kept), stream[-kept:])

    def mlp_input(self, entering: Tensor, mid: Stream) -> Stream:
        """At the positions of ``mid``, which may be only the last of those that entered."""
        return entering[-len(mid) :] if self._parallel else mid

    def neurons(self, mlp_input: Stream) -> Float[Tensor, "position episode d_mlp"]:
        assert self.mlp is not None
        normed = self.norm(mlp_input, self.mlp.gain, self.mlp.shift)
        inner = F.linear(normed, self.mlp.W_in.T, self.mlp.b_in)
        if self.mlp.gate is None:
            return self._activation(inner)
        W_gate, b_gate = self.mlp.gate
        return self._activation(F.linear(normed, W_gate.T, b_gate)) * inner

    def mlp_output(self, mlp_input: Stream) -> Stream:
        assert self.mlp is not None
        return F.linear(self.neurons(mlp_input), self.mlp.W_out.T, self.mlp.b_out)

    def add_mlp(self, entering: Tensor, mid: Stream) -> Stream:
        return mid if self.mlp is None else self._add_neurons(self.neurons(self.mlp_input(entering, mid)), mid)

    def _add_neurons(self, neurons: Float[Tensor, "position episode d_mlp"], onto: Stream) -> Stream:
        assert self.mlp is not None
        return _add_product(onto + self.mlp.b_out, neurons, self.mlp.W_out)


def _cast(weights: Any, dtype: torch.dtype) -> Any:
    if isinstance(weights, AttentionWeights | MlpWeights):
        return type(weights)(**{name: _cast(part, dtype) for name, part in vars(weights).items()})
    if isinstance(weights, tuple):
        return tuple(_cast(part, dtype) for part in weights)
    return None if weights is None else weights.to(dtype)


def after(whole: Tensor, late: Tensor) -> Tensor:
    """``whole``, with ``late`` in place of its last positions."""
    return late if len(late) == len(whole) else torch.cat([whole[: -len(late)], late])


def _add_product(fresh: Stream, left: Float[Tensor, "position episode k"], right: Float[Tensor, "k d_model"]) -> Stream:
    """Adds ``left @ right`` into a tensor that nothing else holds."""
    return fresh.flatten(0, 1).addmm_(left.flatten(0, 1), right).view_as(fresh)
