"""The Transformer as training runs it. ``transformer.py`` is its reference.

It has no hooks, one matrix for q, k and v, and computes the last block and the logits at the query alone.

At 17 positions and 8 dimensions a head, PyTorch's CPU attention kernel is slower on two threads than on one, and its
tanh is several times slower than its sigmoid. So eager CPU steps use the versions at the end of this file.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mechicl.model.architecture import EPS, Weights, prefixed, sinusoids, under
from mechicl.model.clamps import FREE, Clamping
from mechicl.task.episodes import interleave

_UNCHANGED = ("ln1.w", "ln1.b", "ln2.w", "ln2.b", "attn.b_O", "mlp.W_in", "mlp.b_in", "mlp.W_out", "mlp.b_out")
# tanh GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@dataclass(frozen=True)
class Trace:
    """A forward pass: every attention pattern, and the query's final stream with what heads and MLPs wrote to it."""

    patterns: Float[Tensor, "n layer head query key"]
    heads: Float[Tensor, "n d_model"]
    mlps: Float[Tensor, "n d_model"]
    stream: Float[Tensor, "n d_model"]


def _parameter(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format))


class FastBlock(nn.Module):
    def __init__(self, weights: Weights, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.heads, self.d_head, self.d_model = weights["attn.W_O"].shape
        self.names = [name for name in _UNCHANGED if name in weights]
        matrices, biases = (torch.stack([weights[f"attn.{kind}_{part}"] for part in "QKV"]) for kind in "Wb")
        self.W_QKV = _parameter(rearrange(matrices, "part head model d_head -> model (part head d_head)"))
        self.b_QKV = _parameter(biases.flatten())
        self.W_O = _parameter(weights["attn.W_O"].flatten(0, 1))
        self.rest = nn.ParameterList(_parameter(weights[name]) for name in self.names)

    def unfused(self) -> Weights:
        """The parameters that have the hooked model's shapes, under its names."""
        return dict(zip(self.names, self.rest.parameters(), strict=True))

    def weights(self) -> Weights:
        matrices = self.W_QKV.view(self.d_model, 3, self.heads, self.d_head).permute(1, 2, 0, 3)
        weights = dict(zip(self.names, self.rest, strict=True))
        biases = self.b_QKV.view(3, self.heads, self.d_head)
        for index, part in enumerate("QKV"):
            weights |= {f"attn.W_{part}": matrices[index], f"attn.b_{part}": biases[index]}
        return weights | {"attn.W_O": self.W_O.view(self.heads, self.d_head, self.d_model)}

    def forward(
        self,
        x: Float[Tensor, "row d_model"],
        n: int,
        query_only: bool,
        clamping: Clamping,
        seen: list[tuple[Tensor, ...]] | None = None,
    ) -> Float[Tensor, "out d_model"]:
        """Rows are the positions of ``n`` episodes, laid end to end. ``seen`` collects the parts of a ``Trace``."""
        own = self.unfused()
        d_model = self.d_model
        qkv = self._project(x, n)
        z = self._held(_attend(qkv, query_only), qkv, clamping)
        attended = torch.addmm(own["attn.b_O"], z.reshape(-1, d_model), self.W_O)
        x = (x.view(n, -1, d_model)[:, -1] if query_only else x) + attended
        recalled = None
        if "mlp.W_in" in own:
            normed = F.layer_norm(x, (d_model,), own["ln2.w"], own["ln2.b"], EPS)
            neurons = _gelu(torch.addmm(own["mlp.b_in"], normed, own["mlp.W_in"]))
            recalled = torch.addmm(own["mlp.b_out"], neurons, own["mlp.W_out"])
        if seen is not None:
            outputs = attended - own["attn.b_O"], torch.zeros_like(x) if recalled is None else recalled
            written = (output.view(n, -1, d_model)[:, -1] for output in outputs)
            seen.append((self._pattern(qkv, query_only, clamping), *written))
        return x if recalled is None else x + recalled

    def query_pattern(
        self, x: Float[Tensor, "row d_model"], n: int, clamping: Clamping
    ) -> Float[Tensor, "n head 1 key"]:
        return self._pattern(self._project(x, n), True, clamping)

    def _project(self, x: Float[Tensor, "row d_model"], n: int) -> Float[Tensor, "n position 3 head d_head"]:
        normed = F.layer_norm(x, (self.d_model,), self.rest[0], self.rest[1], EPS)
        return torch.addmm(self.b_QKV, normed, self.W_QKV).view(n, -1, 3, self.heads, self.d_head)

    def _pattern(self, qkv: Tensor, query_only: bool, clamping: Clamping) -> Float[Tensor, "n head query key"]:
        return clamping.hold(self.layer, _pattern(qkv, query_only)[-1].mT.unflatten(0, (len(qkv), self.heads)))

    def _held(
        self, z: Float[Tensor, "n out head d_head"], qkv: Float[Tensor, "n position 3 head d_head"], clamping: Clamping
    ) -> Float[Tensor, "n out head d_head"]:
        """A clamped head mixes its values again, so that the others keep their kernel."""
        for head, ideal in clamping.ideals(self.layer, qkv.shape[1], z).items():
            ideal = ideal[:, -z.shape[1] :]
            chosen = torch.arange(self.heads, device=z.device)[:, None] == head
            z = torch.where(ideal.any(dim=-1)[..., None, None] & chosen, (ideal @ qkv[:, :, 2, head])[:, :, None], z)
        return z


class FastTransformer(nn.Module):
    W_pos: Tensor

    def __init__(self, weights: Weights, layers: int, positions: int, tied: bool = False) -> None:
        super().__init__()
        self.W_E = _parameter(weights["embed.W_E"])
        self.blocks = nn.ModuleList(FastBlock(under(f"blocks.{layer}.", weights), layer) for layer in range(layers))
        self.w_final = _parameter(weights["ln_final.w"])
        self.b_final = _parameter(weights["ln_final.b"])
        self.W_U = None if tied else _parameter(weights["unembed.W_U"])
        self.b_U = _parameter(weights["unembed.b_U"])
        self.register_buffer("W_pos", sinusoids(positions, len(self.w_final)), persistent=False)

    @property
    def output_weights(self) -> Float[Tensor, "d_model label"]:
        """A tied model has no ``W_U`` of its own."""
        return self.W_E.T if self.W_U is None else self.W_U

    def weights(self) -> Weights:
        """Views of the parameters under the hooked model's names."""
        weights: Weights = {"embed.W_E": self.W_E, "ln_final.w": self.w_final, "ln_final.b": self.b_final}
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, FastBlock)
            weights |= prefixed(f"blocks.{layer}.", block.weights())
        return weights | {"unembed.W_U": self.output_weights, "unembed.b_U": self.b_U}

    def forward(
        self, images: Float[Tensor, "n slot d_model"], labels: Int[Tensor, "n slot"], clamping: Clamping = FREE
    ) -> Float[Tensor, "n label"]:
        x = self.embed(images, labels)
        copy = clamping.copy
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, FastBlock)
            if copy is not None and copy.layer == layer:
                clamping.watch(layer, block.query_pattern(x, len(labels), clamping))
                return clamping.logits(len(self.b_U), 1)[:, 0]
            x = block(x, len(labels), layer == len(self.blocks) - 1, clamping)
        return self.unembed(x)

    def trace(
        self, images: Float[Tensor, "n slot d_model"], labels: Int[Tensor, "n slot"], clamping: Clamping = FREE
    ) -> Trace:
        x = self.embed(images, labels)
        seen: list[tuple[Tensor, ...]] = []
        for block in self.blocks:
            x = block(x, len(labels), False, clamping, seen)
        patterns, heads, mlps = (torch.stack(part, dim=1) for part in zip(*seen, strict=True))
        return Trace(patterns, heads.sum(dim=1), mlps.sum(dim=1), x.unflatten(0, (len(labels), -1))[:, -1])

    def unembed(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n label"]:
        return torch.addmm(self.b_U, F.layer_norm(x, x.shape[1:], self.w_final, self.b_final, EPS), self.output_weights)

    def embed(
        self, images: Float[Tensor, "n slot d_model"], labels: Int[Tensor, "n slot"]
    ) -> Float[Tensor, "row d_model"]:
        return (interleave(images, F.embedding(labels[:, :-1], self.W_E)) + self.W_pos).flatten(0, 1)


def _eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype != torch.bfloat16 and not torch.compiler.is_compiling()


def _gelu(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return _Gelu.apply(x) if _eager_cpu(x) else F.gelu(x, approximate="tanh")


def _attend(qkv: Float[Tensor, "n position 3 head d_head"], query_only: bool) -> Float[Tensor, "n out head d_head"]:
    """Causal attention from every position, or from the last alone."""
    if _eager_cpu(qkv):
        return _Attention.apply(qkv, query_only)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    # All but cuDNN's, which recent GPUs prefer, and which builds a plan for each shape with long sequences in mind.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        z = F.scaled_dot_product_attention(q[:, :, -1:] if query_only else q, k, v, is_causal=not query_only)
    return z.transpose(1, 2)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_full((), _LINEAR), x, x, value=_CUBIC).mul_(x).sigmoid_()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, gate = ctx.saved_tensors
        slope = torch.addcmul(x.new_full((), _LINEAR), x, x, value=3 * _CUBIC).mul_(x)
        return torch.ops.aten.sigmoid_backward(slope, gate).add_(gate).mul_(grad)


def _pattern(qkv: Float[Tensor, "n position 3 head d_head"], query_only: bool) -> tuple[Tensor, ...]:
    """q, k, v and the pattern, with positions last: 17 fills more of a vector register than 8."""
    n, positions, _, heads, d_head = qkv.shape
    q, k, v = qkv.permute(2, 0, 3, 4, 1).reshape(3, n * heads, d_head, positions)
    mask = qkv.new_full((positions, positions), -math.inf).tril(-1)
    if query_only:
        q = q[..., -1:]
        mask = mask[:, -1:]
    return q, k, v, torch.baddbmm(mask, k.mT, q, alpha=d_head**-0.5).softmax(dim=1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, query_only: bool) -> Tensor:
        n, _, _, heads, d_head = qkv.shape
        q, k, v, pattern = _pattern(qkv, query_only)
        ctx.save_for_backward(q, k, v, pattern)
        return torch.bmm(v, pattern).view(n, heads, d_head, -1).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        q, k, v, pattern = ctx.saved_tensors
        n, queries, heads, d_head = grad.shape
        d_z = grad.permute(0, 2, 3, 1).reshape(n * heads, d_head, queries)
        d_scores = torch.bmm(v.mT, d_z).mul_(pattern)
        d_scores.addcmul_(pattern, d_scores.sum(dim=1, keepdim=True), value=-1).mul_(d_head**-0.5)
        d_qkv = k.new_zeros(3, *k.shape)
        d_qkv[0, ..., -queries:] = torch.bmm(k, d_scores)
        torch.bmm(q, d_scores.mT, out=d_qkv[1])
        torch.bmm(d_z, pattern.mT, out=d_qkv[2])
        return d_qkv.view(3, n, heads, d_head, -1).permute(1, 4, 0, 2, 3), None
