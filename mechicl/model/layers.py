"""The Transformer's equations, with HookedTransformer's names for every weight and activation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint

from mechicl.episodes.batch import POSITIONS
from mechicl.model import shape


@dataclass
class ModelConfig:
    """What TransformerLens reads from ``model.cfg``. It is not frozen because its tools switch the ``use_`` flags."""

    n_layers: int
    d_vocab: int
    model_name: str = "mechicl"
    n_heads: int = shape.N_HEADS
    d_model: int = shape.D_MODEL
    d_head: int = shape.D_HEAD
    d_mlp: int = shape.D_MLP
    n_ctx: int = POSITIONS
    eps: float = shape.EPS
    act_fn: str = "gelu_new"
    normalization_type: str = "LN"
    positional_embedding_type: str = "standard"
    attention_dir: str = "causal"
    attn_only: bool = False
    n_key_value_heads: int | None = None
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    use_attn_result: bool = False
    use_split_qkv_input: bool = False
    use_hook_mlp_in: bool = False

    @property
    def d_vocab_out(self) -> int:
        return self.d_vocab


def empty(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size))


class LayerNorm(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.eps, self.w, self.b = cfg.eps, empty(cfg.d_model), empty(cfg.d_model)
        self.hook_scale, self.hook_normalized = HookPoint(), HookPoint()

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        x = x - x.mean(dim=-1, keepdim=True)
        scale = self.hook_scale((x.square().mean(dim=-1, keepdim=True) + self.eps).sqrt())
        return self.hook_normalized(x / scale) * self.w + self.b


class Attention(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.W_Q, self.W_K, self.W_V = (empty(cfg.n_heads, cfg.d_model, cfg.d_head) for _ in range(3))
        self.b_Q, self.b_K, self.b_V = (empty(cfg.n_heads, cfg.d_head) for _ in range(3))
        self.W_O, self.b_O = empty(cfg.n_heads, cfg.d_head, cfg.d_model), empty(cfg.d_model)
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
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        pattern = self.hook_pattern(self.hook_attn_scores(scores.masked_fill(future, -torch.inf)).softmax(dim=-1))
        z = self.hook_z(torch.einsum("bhqk,bkhd->bqhd", pattern, v))
        if self.cfg.use_attn_result:
            return self.hook_result(torch.einsum("bqhd,hdm->bqhm", z, self.W_O)).sum(dim=2) + self.b_O
        return z.flatten(2) @ self.W_O.flatten(0, 1) + self.b_O


class MLP(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_in, self.b_in = empty(cfg.d_model, cfg.d_mlp), empty(cfg.d_mlp)
        self.W_out, self.b_out = empty(cfg.d_mlp, cfg.d_model), empty(cfg.d_model)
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
        # HookedTransformer had the per-head inputs on the block, and TransformerLens 4 looks for them on `attn`.
        self.hook_q_input, self.hook_k_input, self.hook_v_input = HookPoint(), HookPoint(), HookPoint()

    def forward(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        x = self.hook_resid_pre(x)
        if self.cfg.use_split_qkv_input:
            per_head = x[:, :, None].expand(-1, -1, self.cfg.n_heads, -1)
            q_input = self.ln1(self.attn.hook_q_input(self.hook_q_input(per_head.clone())))
            k_input = self.ln1(self.attn.hook_k_input(self.hook_k_input(per_head.clone())))
            v_input = self.ln1(self.attn.hook_v_input(self.hook_v_input(per_head.clone())))
        else:
            q_input = k_input = v_input = self.ln1(x)
        x = self.hook_resid_mid(x + self.hook_attn_out(self.attn(q_input, k_input, v_input)))
        mlp_in = self.hook_mlp_in(x.clone()) if self.cfg.use_hook_mlp_in else x
        return self.hook_resid_post(x + self.hook_mlp_out(self.mlp(self.ln2(mlp_in))))


class Unembed(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_U, self.b_U = empty(cfg.d_model, cfg.d_vocab), empty(cfg.d_vocab)

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch label"]:
        return F.linear(x, self.W_U.T, self.b_U)
