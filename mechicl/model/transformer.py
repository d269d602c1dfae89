"""The Transformer's equations, with HookedTransformer's names for every weight and activation.

    x = embed(tokens) + positions
    x = x + attention(norm(x))      # these two lines once for each block
    x = x + mlp(norm(x))
    logits = unembed(norm(x))

A ``HookPoint`` returns its input, and is where TransformerLens reads or replaces an activation.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix, HookedRootModule
from transformer_lens.hook_points import HookPoint

from mechicl.model.architecture import ModelConfig, sinusoids
from mechicl.model.embedding import Embed


def _empty(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size))


class PosEmbed(nn.Module):
    W_pos: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("W_pos", sinusoids(), persistent=False)

    def forward(self, x: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos d_model"]:
        # A copy, since hooks may write into it.
        return self.W_pos[: x.shape[1]].repeat(len(x), 1, 1)


class LayerNorm(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.eps, self.w, self.b = cfg.eps, _empty(cfg.d_model), _empty(cfg.d_model)
        self.hook_scale, self.hook_normalized = HookPoint(), HookPoint()

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        x = x - x.mean(dim=-1, keepdim=True)
        scale = self.hook_scale((x.square().mean(dim=-1, keepdim=True) + self.eps).sqrt())
        return self.hook_normalized(x / scale) * self.w + self.b


class Attention(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.W_Q, self.W_K, self.W_V = (_empty(cfg.n_heads, cfg.d_model, cfg.d_head) for _ in range(3))
        self.b_Q, self.b_K, self.b_V = (_empty(cfg.n_heads, cfg.d_head) for _ in range(3))
        self.W_O, self.b_O = _empty(cfg.n_heads, cfg.d_head, cfg.d_model), _empty(cfg.d_model)
        self.hook_q_input, self.hook_k_input, self.hook_v_input = HookPoint(), HookPoint(), HookPoint()
        self.hook_q, self.hook_k, self.hook_v = HookPoint(), HookPoint(), HookPoint()
        self.hook_attn_scores, self.hook_pattern = HookPoint(), HookPoint()
        self.hook_z, self.hook_result = HookPoint(), HookPoint()

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    def forward(
        self,
        q_input: Float[Tensor, "batch pos *head d_model"],
        k_input: Float[Tensor, "batch pos *head d_model"],
        v_input: Float[Tensor, "batch pos *head d_model"],
    ) -> Float[Tensor, "batch pos d_model"]:
        project = "bphm,hmd->bphd" if q_input.ndim == 4 else "bpm,hmd->bphd"
        q = self.hook_q(torch.einsum(project, q_input, self.W_Q) + self.b_Q)
        k = self.hook_k(torch.einsum(project, k_input, self.W_K) + self.b_K)
        v = self.hook_v(torch.einsum(project, v_input, self.W_V) + self.b_V)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / self.cfg.d_head**0.5
        queries, keys = scores.shape[-2:]
        future = torch.ones(queries, keys, dtype=torch.bool, device=scores.device).triu(1 + keys - queries)
        pattern = self.hook_pattern(self.hook_attn_scores(scores.masked_fill(future, -torch.inf)).softmax(dim=-1))
        z = self.hook_z(torch.einsum("bhqk,bkhd->bqhd", pattern, v))
        if self.cfg.use_attn_result:
            return self.hook_result(torch.einsum("bqhd,hdm->bqhm", z, self.W_O)).sum(dim=2) + self.b_O
        return z.flatten(2) @ self.W_O.flatten(0, 1) + self.b_O


class MLP(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_in, self.b_in = _empty(cfg.d_model, cfg.d_mlp), _empty(cfg.d_mlp)
        self.W_out, self.b_out = _empty(cfg.d_mlp, cfg.d_model), _empty(cfg.d_model)
        self.hook_pre, self.hook_post = HookPoint(), HookPoint()

    def forward(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        pre = self.hook_pre(F.linear(x, self.W_in.T, self.b_in))
        return F.linear(self.hook_post(F.gelu(pre, approximate="tanh")), self.W_out.T, self.b_out)


class Block(nn.Module):
    hook_out_is_single_residual_stream = True

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.ln1, self.attn, self.ln2, self.mlp = LayerNorm(cfg), Attention(cfg), LayerNorm(cfg), MLP(cfg)
        self.hook_resid_pre, self.hook_resid_mid, self.hook_resid_post = HookPoint(), HookPoint(), HookPoint()
        self.hook_attn_out, self.hook_mlp_in, self.hook_mlp_out = HookPoint(), HookPoint(), HookPoint()
        self.hook_attn_in = HookPoint()
        # HookedTransformer had the per-head inputs on the block, and TransformerLens 4 looks for them on `attn`.
        self.hook_q_input, self.hook_k_input, self.hook_v_input = HookPoint(), HookPoint(), HookPoint()

    def forward(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch _pos d_model"]:
        x = self.hook_resid_pre(x)
        attn_in = x
        if self.cfg.use_attn_in or self.cfg.use_split_qkv_input:
            attn_in = x[:, :, None].repeat(1, 1, self.cfg.n_heads, 1)
        if self.cfg.use_attn_in:
            attn_in = self.hook_attn_in(attn_in)
        if self.cfg.use_split_qkv_input:
            q_input = self.ln1(self.attn.hook_q_input(self.hook_q_input(attn_in.clone())))
            k_input = self.ln1(self.attn.hook_k_input(self.hook_k_input(attn_in.clone())))
            v_input = self.ln1(self.attn.hook_v_input(self.hook_v_input(attn_in.clone())))
        else:
            q_input = k_input = v_input = self.ln1(attn_in)
        x = self.hook_resid_mid(x + self.hook_attn_out(self.attn(q_input, k_input, v_input)))
        mlp_in = self.hook_mlp_in(x.clone()) if self.cfg.use_hook_mlp_in else x
        return self.hook_resid_post(x + self.hook_mlp_out(self.mlp(self.ln2(mlp_in))))


class Unembed(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_U, self.b_U = _empty(cfg.d_model, cfg.d_vocab), _empty(cfg.d_vocab)

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch label"]:
        return F.linear(x, self.W_U.T, self.b_U)


class Transformer(HookedRootModule):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed, self.hook_embed = Embed(cfg), HookPoint()
        self.pos_embed, self.hook_pos_embed = PosEmbed(), HookPoint()
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.n_layers))
        self.ln_final, self.unembed = LayerNorm(cfg), Unembed(cfg)

    def _add_positions(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        return self.hook_embed(x) + self.hook_pos_embed(self.pos_embed(x))

    def forward(
        self,
        input: Any,
        return_type: str | None = "logits",
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        x = self._add_positions(self.embed(input)) if start_at_layer is None else input
        for block in list(self.blocks)[start_at_layer:stop_at_layer]:
            x = block(x)
        if stop_at_layer is not None:
            return x
        x = self.ln_final(x)
        return self.unembed(x) if return_type else None
