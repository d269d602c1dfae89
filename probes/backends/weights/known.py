"""The models that the fast path knows. It goes by their structure, and any other model takes the plain path."""

from torch import nn

from probes.core.checks import Model, Unsupported
from probes.core.structure import has_hooks, is_bridge, package_of, readable, wrapped_config

FAMILIES = (
    "gemma",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "llama",
    "mistral",
    "olmo",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "stablelm",
    "starcoder2",
)
"""Hugging Face's, by ``model_type``. A test holds each to the plain path."""
_SETTINGS = ("clip_qkv", "qk_layernorm", "scale_attn_by_inverse_layer_idx", "use_bidirectional_attention")
"""Those of these families that make their attention more than a causal softmax."""
_PARTS = {
    "Conv1D",
    "Dropout",
    "Embedding",
    "FastGELUActivation",
    "GELU",
    "GELUActivation",
    "GELUTanh",
    "Identity",
    "LayerNorm",
    "Linear",
    "ModuleList",
    "NewGELUActivation",
    "ReLU",
    "SiLU",
    "SiLUActivation",
}
"""What those families take from PyTorch and from the rest of Hugging Face's library."""


def require_known(model: Model, length: int) -> None:
    """For prompts of up to this ``length``. A model that is no bridge says for itself, by ``is_plain_transformer``."""
    if has_hooks(model):
        raise Unsupported("The fast method runs from the weights, and would miss the model's hooks: leave it out.")
    if cause := _unknown_kind(model, length) or _unknown_part(model):
        raise Unsupported(f"The fast method knows only plain pre-norm Transformers, and {cause}: leave method out.")


def _unknown_kind(model: Model, length: int) -> str | None:
    if not is_bridge(model):
        return None if getattr(model, "is_plain_transformer", False) else "this model does not say that it is one"
    config = wrapped_config(model)
    family = getattr(config, "model_type", None)
    if family not in FAMILIES or package_of(model.original_model) != "transformers":
        return f"this model is a {type(model.original_model).__name__}"
    window = getattr(config, "sliding_window", None)
    if window and window < length:
        return f"this model's window of {window} tokens is shorter than the prompts"
    return next((f"this model has {name}" for name in _SETTINGS if getattr(config, name, None)), None)


def _unknown_part(model: Model) -> str | None:
    """The embeddings are left out, since the model itself runs them."""
    for root in ("blocks", "ln_final", "unembed"):
        for name, module in getattr(model, root, nn.Identity()).named_modules(prefix=root):
            if not _is_known(module, model):
                return f"this model has a {type(module).__name__} from {package_of(module)} at {readable(name)}"
    return None


def _is_known(module: nn.Module, model: Model) -> bool:
    kind = type(module)
    if package_of(module) == "transformer_lens":
        return True
    if package_of(module) in ("torch", "transformers") and kind.__name__ in _PARTS:
        return True
    if is_bridge(model):
        return kind.__module__ == type(model.original_model).__module__
    return package_of(module) == package_of(model)
