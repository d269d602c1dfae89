"""A model's weights for the page, and outputs of PyTorch's by which the page checks that it runs them rightly."""

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechicl.model.encoder import Bottleneck, ConvNorm
from mechicl.model.hooked import HookedModel
from mechicl.model.transformer import Block
from mechicl.report.arrays import Json, packed, packed_rows
from mechicl.task.images.glyphs import drawings_of

PAD_SIZE = 105
"""The reader draws at the size of Omniglot's files, and the page resizes from there."""
_CHECKED_LABELS = 16


def transformer(model: HookedModel) -> Json:
    cfg = model.cfg
    return {
        "width": cfg.d_model,
        "heads": cfg.n_heads,
        "eps": cfg.eps,
        "clamps": [{"kind": each.kind, "layer": each.layer, "head": each.head} for each in model.config.clamps],
        "labels": packed_rows(model.W_E),
        "positions": packed(model.W_pos),
        "blocks": [_block(block) for block in model.blocks],
        "finalNorm": _norm(model.ln_final),
        "unembed": {"weight": packed_rows(model.W_U.T), "bias": packed(model.b_U)},
    }


def encoder(model: HookedModel) -> Json:
    resnet = model.encoder
    return {
        "size": resnet.image_size,
        "invert": resnet.invert,
        "stem": _convolution(resnet.stem),
        "blocks": [_bottleneck(block) for block in resnet.blocks],
        "centre": packed(resnet.centre),
        "gain": packed(resnet.gain),
        "centred": model.embed.centred,
    }


def expected(model: HookedModel, tokens: Int[Tensor, "episode position"]) -> Json:
    """The best logits of some episodes, and the embedding of one picture."""
    best = model.query_logits(tokens).topk(min(_CHECKED_LABELS, model.cfg.d_vocab))
    rows = zip(tokens.tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
    picture = drawings_of(0, PAD_SIZE)[:1].to(model.W_E)
    return {
        "episodes": [{"tokens": row, "labels": labels, "logits": logits} for row, labels, logits in rows],
        "picture": packed(picture),
        "embedding": packed(model.embed.encode(picture)),
    }


def _block(block: nn.Module) -> Json:
    assert isinstance(block, Block)
    attn = block.attn
    weights = {
        "norm1": _norm(block.ln1),
        "query": _linear(rearrange(attn.W_Q, "head model d -> model (head d)"), attn.b_Q),
        "key": _linear(rearrange(attn.W_K, "head model d -> model (head d)"), attn.b_K),
        "value": _linear(rearrange(attn.W_V, "head model d -> model (head d)"), attn.b_V),
        "output": _linear(rearrange(attn.W_O, "head d model -> (head d) model"), attn.b_O),
    }
    if not block.cfg.attn_only:
        weights["norm2"] = _norm(block.ln2)
        weights["mlpIn"] = _linear(block.mlp.W_in, block.mlp.b_in)
        weights["mlpOut"] = _linear(block.mlp.W_out, block.mlp.b_out)
    return weights


def _linear(weight: Float[Tensor, "inputs outputs"], bias: Tensor) -> Json:
    return {"weight": packed(weight.T), "bias": packed(bias)}


def _norm(norm: nn.Module) -> Json:
    return {"gain": packed(norm.get_parameter("w")), "bias": packed(norm.get_parameter("b"))}


def _bottleneck(block: nn.Module) -> Json:
    assert isinstance(block, Bottleneck)
    return {name: _convolution(part) for name, part in block.named_children() if isinstance(part, ConvNorm)}


def _convolution(layer: ConvNorm) -> Json:
    """With its batch norm folded in."""
    norm = layer.norm
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    weight = rearrange(layer.weight, "outputs inputs row column -> (row column inputs) outputs")
    folded = _linear(weight * gain, norm.bias - gain * norm.running_mean)
    return folded | {"kernel": layer.kernel, "stride": layer.stride}
