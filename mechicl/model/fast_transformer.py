"""The Transformer as training runs it. ``HookedModel`` is its reference.

It has no hooks, one matrix for q, k and v, and computes the last block and the logits at the query alone.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechicl.episodes.batch import interleave
from mechicl.model.kernels import attend, gelu
from mechicl.model.shape import D_HEAD, D_MODEL, EPS, N_HEADS, Weights, prefixed, sinusoids, under

_UNCHANGED = ("ln1.w", "ln1.b", "ln2.w", "ln2.b", "attn.b_O", "mlp.W_in", "mlp.b_in", "mlp.W_out", "mlp.b_out")


def _parameter(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format))


class FastBlock(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        matrices, biases = (torch.stack([weights[f"attn.{kind}_{part}"] for part in "QKV"]) for kind in "Wb")
        self.W_QKV = _parameter(rearrange(matrices, "part head model d_head -> model (part head d_head)"))
        self.b_QKV = _parameter(biases.flatten())
        self.W_O = _parameter(weights["attn.W_O"].flatten(0, 1))
        self.rest = nn.ParameterList(_parameter(weights[name]) for name in _UNCHANGED)

    def weights(self) -> Weights:
        matrices = rearrange(self.W_QKV, "model (part head d_head) -> part head model d_head", part=3, head=N_HEADS)
        weights = dict(zip(_UNCHANGED, self.rest, strict=True))
        for part, matrix, bias in zip("QKV", matrices, self.b_QKV.view(3, N_HEADS, D_HEAD), strict=True):
            weights |= {f"attn.W_{part}": matrix, f"attn.b_{part}": bias}
        return weights | {"attn.W_O": self.W_O.view(N_HEADS, D_HEAD, D_MODEL)}

    def forward(self, x: Float[Tensor, "row d_model"], n: int, query_only: bool) -> Float[Tensor, "out d_model"]:
        """Rows are the positions of ``n`` episodes, laid end to end."""
        w1, b1, w2, b2, b_O, W_in, b_in, W_out, b_out = self.rest.parameters()
        qkv = torch.addmm(self.b_QKV, F.layer_norm(x, (D_MODEL,), w1, b1, EPS), self.W_QKV)
        z = attend(qkv.view(n, -1, 3, N_HEADS, D_HEAD), query_only)
        if query_only:
            x = x.view(n, -1, D_MODEL)[:, -1]
        x = x + torch.addmm(b_O, z.reshape(-1, D_MODEL), self.W_O)
        pre = torch.addmm(b_in, F.layer_norm(x, (D_MODEL,), w2, b2, EPS), W_in)
        return x + torch.addmm(b_out, gelu(pre), W_out)


class FastTransformer(nn.Module):
    W_pos: Tensor

    def __init__(self, weights: Weights, layers: int) -> None:
        super().__init__()
        self.W_E = _parameter(weights["embed.W_E"])
        self.blocks = nn.ModuleList(FastBlock(under(f"blocks.{layer}.", weights)) for layer in range(layers))
        self.w_final, self.b_final = _parameter(weights["ln_final.w"]), _parameter(weights["ln_final.b"])
        self.W_U, self.b_U = _parameter(weights["unembed.W_U"]), _parameter(weights["unembed.b_U"])
        self.register_buffer("W_pos", sinusoids(), persistent=False)

    def weights(self) -> Weights:
        """Views of the parameters under the hooked model's names."""
        weights: Weights = {"embed.W_E": self.W_E, "ln_final.w": self.w_final, "ln_final.b": self.b_final}
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, FastBlock)
            weights |= prefixed(f"blocks.{layer}.", block.weights())
        return weights | {"unembed.W_U": self.W_U, "unembed.b_U": self.b_U}

    def forward(self, images: Float[Tensor, "n 9 d_model"], labels: Int[Tensor, "n 9"]) -> Float[Tensor, "n label"]:
        x = (interleave(images, F.embedding(labels[:, :-1], self.W_E)) + self.W_pos).flatten(0, 1)
        for layer, block in enumerate(self.blocks):
            x = block(x, len(labels), layer == len(self.blocks) - 1)
        return torch.addmm(self.b_U, F.layer_norm(x, (D_MODEL,), self.w_final, self.b_final, EPS), self.W_U)
