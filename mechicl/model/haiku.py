"""Weights saved from the authors' Haiku model, as ``params/<module>/<name>`` and ``state/<module>/<name>`` arrays."""

import torch
from einops import rearrange

from mechicl.config import PRESETS, Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights, prefixed, under
from mechicl.model.encoder import GROUPS

_D_MODEL = PRESETS["paper"].d_model
_HEADS = PRESETS["paper"].heads
_D_HEAD = _D_MODEL // _HEADS
_RESNET = "input_embedder/simple_res_net/~/"


def from_haiku(arrays: Weights, name: str) -> tuple[Weights, Config]:
    """The arrays do not record the number of heads, so the authors' 8 is assumed."""
    layers = max(1, sum(key.endswith("/dense_block/linear/w") for key in arrays))
    try:
        weights = _transformer(arrays, layers) | prefixed("encoder.", _encoder(arrays))
    except KeyError as error:
        raise MechiclError(f"{name} has no array {error}: give the Haiku model's params and state.") from error
    except RuntimeError as error:
        raise MechiclError(f"{name} has other shapes than the paper's model: its width must be {_D_MODEL}.") from error
    return weights, PRESETS["paper"].override({"layers": layers})


def _transformer(arrays: Weights, layers: int) -> Weights:
    top = under("params/transformer/", arrays)
    weights = {"embed.W_E": arrays["params/input_embedder/embs"]}
    weights |= {"ln_final.w": top["layer_norm/scale"], "ln_final.b": top["layer_norm/offset"]}
    weights |= {"unembed.W_U": top["linear/w"], "unembed.b_U": top["linear/b"]}
    for layer in range(layers):
        source = under(f"transformer_block{f'_{layer}' if layer else ''}/", top)
        attention = under("self_attention_block/causal_self_attention/", source)
        block = {
            "attn.W_O": attention["linear_3/w"].view(_HEADS, _D_HEAD, _D_MODEL),
            "attn.b_O": attention["linear_3/b"],
        }
        for part, name in zip("QKV", ("linear", "linear_1", "linear_2"), strict=True):
            block[f"attn.W_{part}"] = rearrange(attention[f"{name}/w"], "model (head d) -> head model d", head=_HEADS)
            block[f"attn.b_{part}"] = attention[f"{name}/b"].view(_HEADS, _D_HEAD)
        for ours, name in (("ln1", "layer_norm"), ("ln2", "layer_norm_1")):
            block |= {f"{ours}.w": source[f"{name}/scale"], f"{ours}.b": source[f"{name}/offset"]}
        for ours, name in (("in", "dense_block/linear"), ("out", "dense_block/linear_1")):
            block |= {f"mlp.W_{ours}": source[f"{name}/w"], f"mlp.b_{ours}": source[f"{name}/b"]}
        weights |= prefixed(f"blocks.{layer}.", block)
    return weights


def _encoder(arrays: Weights) -> Weights:
    units = {"stem": ("initial_conv", "initial_batchnorm")}
    for index in range(2 * len(GROUPS)):
        home = f"block_group_{index // 2}/~/block_{index % 2}/~/"
        for place, ours in enumerate(("narrow", "spatial", "widen")):
            units[f"blocks.{index}.{ours}"] = (f"{home}conv_{place}", f"{home}batchnorm_{place}")
        if index % 2 == 0:
            units[f"blocks.{index}.shortcut"] = (f"{home}shortcut_conv", f"{home}shortcut_batchnorm")
    weights = {"centre": torch.zeros(_D_MODEL), "gain": torch.ones(_D_MODEL)}
    for ours, (conv, norm) in units.items():
        weights[f"{ours}.weight"] = rearrange(arrays[f"params/{_RESNET}{conv}/w"], "h w i o -> o i h w")
        weights[f"{ours}.norm.weight"] = arrays[f"params/{_RESNET}{norm}/scale"].flatten()
        weights[f"{ours}.norm.bias"] = arrays[f"params/{_RESNET}{norm}/offset"].flatten()
        weights[f"{ours}.norm.running_mean"] = arrays[f"state/{_RESNET}{norm}/~/mean_ema/average"].flatten()
        weights[f"{ours}.norm.running_var"] = arrays[f"state/{_RESNET}{norm}/~/var_ema/average"].flatten()
        weights[f"{ours}.norm.num_batches_tracked"] = torch.tensor(0)
    return weights
