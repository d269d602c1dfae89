"""The Transformer's equations, with HookedTransformer's names for every weight and activation.

    x = embed(tokens) + positions
    x = x + attention(norm(x))      # these two lines once for each block
    x = x + mlp(norm(x))            # unless it is attention only
    logits = unembed(norm(x))

A ``HookPoint`` returns its input, and is where TransformerLens reads or replaces an activation.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix, HookedRootModule
from transformer_lens.hook_points import HookPoint

from mechicl.errors import MechiclError, check_function, nearest
from mechicl.model.architecture import ModelConfig, sinusoids
from mechicl.model.clamps import FREE, Clamping
from mechicl.model.embedding import Embed

HOOK_FLAGS = {
    "hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("hook_q_input", "hook_k_input", "hook_v_input"), "use_split_qkv_input"),
}


def _empty(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size))


class PosEmbed(nn.Module):
    W_pos: Tensor

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.register_buffer("W_pos", sinusoids(cfg.n_ctx, cfg.d_model), persistent=False)

    def forward(self, x: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos d_model"]:
        # A copy, since hooks may write into it.
        return self.W_pos[: x.shape[1]].repeat(len(x), 1, 1)


class LayerNorm(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.eps = cfg.eps
        self.w = _empty(cfg.d_model)
        self.b = _empty(cfg.d_model)
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        x = x - x.mean(dim=-1, keepdim=True)
        scale = self.hook_scale((x.square().mean(dim=-1, keepdim=True) + self.eps).sqrt())
        return self.hook_normalized(x / scale) * self.w + self.b


class Attention(nn.Module):
    def __init__(self, cfg: ModelConfig, layer: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.layer = layer
        self.W_Q, self.W_K, self.W_V = (_empty(cfg.n_heads, cfg.d_model, cfg.d_head) for _ in range(3))
        self.b_Q, self.b_K, self.b_V = (_empty(cfg.n_heads, cfg.d_head) for _ in range(3))
        self.W_O = _empty(cfg.n_heads, cfg.d_head, cfg.d_model)
        self.b_O = _empty(cfg.d_model)
        self.hook_q_input = HookPoint()
        self.hook_k_input = HookPoint()
        self.hook_v_input = HookPoint()
        self.hook_q = HookPoint()
        self.hook_k = HookPoint()
        self.hook_v = HookPoint()
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()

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
        clamping: Clamping = FREE,
    ) -> Float[Tensor, "batch pos d_model"]:
        project = "bphm,hmd->bphd" if q_input.ndim == 4 else "bpm,hmd->bphd"
        q = self.hook_q(torch.einsum(project, q_input, self.W_Q) + self.b_Q)
        k = self.hook_k(torch.einsum(project, k_input, self.W_K) + self.b_K)
        v = self.hook_v(torch.einsum(project, v_input, self.W_V) + self.b_V)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / self.cfg.d_head**0.5
        queries, keys = scores.shape[-2:]
        future = torch.ones(queries, keys, dtype=torch.bool, device=scores.device).triu(1 + keys - queries)
        pattern = self.hook_attn_scores(scores.masked_fill(future, -torch.inf)).softmax(dim=-1)
        pattern = self.hook_pattern(clamping.hold(self.layer, pattern))
        clamping.watch(self.layer, pattern)
        z = self.hook_z(torch.einsum("bhqk,bkhd->bqhd", pattern, v))
        if self.cfg.use_attn_result:
            return self.hook_result(torch.einsum("bqhd,hdm->bqhm", z, self.W_O)).sum(dim=2) + self.b_O
        return z.flatten(2) @ self.W_O.flatten(0, 1) + self.b_O


class MLP(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_in = _empty(cfg.d_model, cfg.d_mlp)
        self.b_in = _empty(cfg.d_mlp)
        self.W_out = _empty(cfg.d_mlp, cfg.d_model)
        self.b_out = _empty(cfg.d_model)
        self.hook_pre = HookPoint()
        self.hook_post = HookPoint()

    def forward(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        pre = self.hook_pre(F.linear(x, self.W_in.T, self.b_in))
        return F.linear(self.hook_post(F.gelu(pre, approximate="tanh")), self.W_out.T, self.b_out)


class Block(nn.Module):
    hook_out_is_single_residual_stream = True

    def __init__(self, cfg: ModelConfig, layer: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.ln1 = LayerNorm(cfg)
        self.attn = Attention(cfg, layer)
        if not cfg.attn_only:
            self.ln2 = LayerNorm(cfg)
            self.mlp = MLP(cfg)
        self.hook_resid_pre = HookPoint()
        self.hook_resid_mid = HookPoint()
        self.hook_resid_post = HookPoint()
        self.hook_attn_out = HookPoint()
        if not cfg.attn_only:
            self.hook_mlp_in = HookPoint()
            self.hook_mlp_out = HookPoint()
        self.hook_attn_in = HookPoint()
        # HookedTransformer had the per-head inputs on the block, and TransformerLens 4 looks for them on `attn`.
        self.hook_q_input = HookPoint()
        self.hook_k_input = HookPoint()
        self.hook_v_input = HookPoint()

    def forward(
        self, x: Float[Tensor, "batch pos d_model"], clamping: Clamping = FREE
    ) -> Float[Tensor, "batch _pos d_model"]:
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
        x = self.hook_resid_mid(x + self.hook_attn_out(self.attn(q_input, k_input, v_input, clamping)))
        if self.cfg.attn_only:
            return self.hook_resid_post(x)
        mlp_in = self.hook_mlp_in(x.clone()) if self.cfg.use_hook_mlp_in else x
        return self.hook_resid_post(x + self.hook_mlp_out(self.mlp(self.ln2(mlp_in))))


class Unembed(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_U = _empty(cfg.d_model, cfg.d_vocab)
        self.b_U = _empty(cfg.d_vocab)

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch label"]:
        return F.linear(x, self.W_U.T, self.b_U)


class Transformer(HookedRootModule):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed = Embed(cfg)
        self.hook_embed = HookPoint()
        self.pos_embed = PosEmbed(cfg)
        self.hook_pos_embed = HookPoint()
        self.blocks = nn.ModuleList(Block(cfg, layer) for layer in range(cfg.n_layers))
        self.ln_final = LayerNorm(cfg)
        self.unembed = Unembed(cfg)
        self._clamped_points: list[str] = []

    def add_clamp(self, name: str, clamp: Callable[..., Tensor | None]) -> None:
        """Adds ``clamp(activation, hook)`` as a permanent hook, with the context's labels and the images' classes in
        ``hook.ctx["labels"]`` and ``hook.ctx["classes"]``. Either is None where the input does not tell it."""
        if name not in self.hook_dict:
            raise MechiclError(f"There is no hook point {name!r}: the nearest is {nearest(name, self.hook_dict)!r}.")
        check_function(f"The clamp on {name}", clamp, "activation", "hook")
        if flag := HOOK_FLAGS.get(name.rpartition(".")[2]):
            setattr(self.cfg, flag, True)

        def checked(tensor: Tensor, hook: HookPoint) -> Tensor:
            # The backward pass may need the original, which a clamp that writes in place would spoil.
            held = clamp(copy := tensor.clone(), hook)
            held = copy if held is None else held
            if not isinstance(held, Tensor) or held.shape != tensor.shape:
                found = f"shape {list(held.shape)}" if isinstance(held, Tensor) else f"a {type(held).__name__}"
                raise MechiclError(f"The clamp on {name} gave {found}: return a tensor of {list(tensor.shape)}.")
            held = held.to(tensor)
            # Minus infinity is how an attention score is masked.
            spoilt = (held.isnan() | held.isposinf()) if name.endswith("hook_attn_scores") else ~held.isfinite()
            if not held.is_meta and spoilt.any() and not (tensor.isnan() | tensor.isposinf()).any():
                raise MechiclError(f"The clamp on {name} gave NaN or infinity for a finite activation: keep it finite.")
            return held

        self.add_hook(name, checked, is_permanent=True)
        self._clamped_points.append(name)

    def _announce(self, clamping: Clamping) -> Clamping:
        for name in self._clamped_points:
            self.hook_dict[name].ctx.update(labels=clamping.labels, classes=clamping.classes)
        return clamping

    def _add_positions(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        return self.hook_embed(x) + self.hook_pos_embed(self.pos_embed(x))

    def _run_blocks(
        self, x: Float[Tensor, "batch pos d_model"], clamping: Clamping, layers: slice = slice(None)
    ) -> Float[Tensor, "batch _pos d_model"]:
        for block in list(self.blocks)[layers]:
            x = block(x, clamping)
        return x

    def _read_out(
        self, x: Float[Tensor, "batch pos d_model"], clamping: Clamping, query_only: bool = False
    ) -> Float[Tensor, "batch *out label"]:
        x = self.ln_final(x)
        if clamping.copy:
            logits = clamping.logits(self.cfg.d_vocab, 1 if query_only else x.shape[1])
            return logits[:, -1] if query_only else logits
        return self.unembed(x[:, -1] if query_only else x)
