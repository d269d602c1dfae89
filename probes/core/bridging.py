"""Wrapping a transformers model in TransformerLens's bridge, so that it still computes what it did.

The bridge rewrites attention, and there it drops an adapter on fused q, k and v, a PyTorch hook, and GPT-2's
``scale_attn_weights=False``. So the model is first put in a form that the bridge knows, and then the two are compared.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources import build_bridge_from_module, detect_tokenizer_bos_eos
from transformers import GPT2LMHeadModel, PreTrainedModel

from probes.core.checks import Model, ProbeError, check_finite, device_of
from probes.core.modes import full_precision
from probes.core.structure import is_hooked, nothing_skipped

_PROMPTS = 2
_POSITIONS = 32
_TOLERANCE = 1e-3
_ROUNDINGS = 8
"""A model may be off by so many times what rounding does to it, which in Pythia-70m reaches a hundredth."""


def language_model_in(wrapped: nn.Module) -> Any:
    """The transformers model itself, or the one inside a wrapper such as PEFT's."""
    if hasattr(wrapped, "original_model") or any(hasattr(part, "original_component") for part in wrapped.modules()):
        raise ProbeError(
            "TransformerLens has already wrapped this model, so the original is lost: give load_model its name or "
            "folder, or a model that has not been wrapped."
        )
    module = next((part for part in wrapped.modules() if isinstance(part, PreTrainedModel)), None)
    if module is None or module.get_output_embeddings() is None or module.config.is_encoder_decoder:
        raise ProbeError(
            f"{type(module or wrapped).__name__} is not a language model with one stack of layers and logits: give "
            "one from transformers.AutoModelForCausalLM."
        )
    if getattr(module, "is_quantized", False) or any(weight.is_meta for weight in module.parameters()):
        raise ProbeError(
            "This model's weights are quantized or not in memory, and the probes read them: load it without "
            "quantization_config and device_map."
        )
    for name, part in wrapped.named_modules():
        if is_hooked(part):
            raise ProbeError(
                f"{name or 'The model'} has a PyTorch hook or another forward, which TransformerLens may not run: "
                "remove it, and put it on the loaded model with add_hook."
            )
    return module


@full_precision()
def bridge(wrapped: nn.Module, tokenizer: Any, name: str) -> Model:
    """It takes ``wrapped`` and the ``tokenizer`` for its own, and changes them."""
    module = language_model_in(wrapped)
    architecture = _architecture(module)
    check_finite(wrapped)
    module.set_attn_implementation("eager")
    tokens = _specimen(module)
    expected = _logits(wrapped, tokens)
    if any(config.is_prompt_learning for config in getattr(wrapped, "peft_config", {}).values()):
        raise ProbeError(
            "This adapter adds virtual tokens to a prompt, and the probes count positions by tokens: use one that "
            "changes weights, such as a LoRA."
        )
    if not expected.amax(dim=2).isfinite().all():
        raise ProbeError(f"This model's logits are NaN or infinite in {expected.dtype}: check it, or use float32.")
    with module.get_input_embeddings().register_forward_hook(_jitter):
        rounding = _error(_logits(wrapped, tokens), expected)
    adapted = hasattr(wrapped, "peft_config") or hasattr(module, "peft_config")
    _merge_adapters(module)
    _scale_queries(module)
    try:
        model = build_bridge_from_module(module, architecture, hf_config=module.config, model_name=name).eval()
        with nothing_skipped(model):
            found = model(tokens)
    except ProbeError:
        raise
    except Exception as error:
        # An adapter that does not fit a model fails wherever it first touches it.
        raise ProbeError(
            f"TransformerLens cannot run this {architecture} ({error}): upgrade transformer-lens, or use another model."
        ) from error
    if not _error(found, expected) <= _TOLERANCE + _ROUNDINGS * rounding:
        cause = "its adapter, once merged" if adapted else "a setting or a layer of this model"
        raise ProbeError(
            f"Under TransformerLens, this model's logits are off by up to {(found - expected).abs().amax():.2g}, so "
            f"the probes would measure another model. It does not reproduce {cause}: upgrade transformer-lens, or use "
            "another model."
        )
    if tokenizer is not None:
        _attach(model, tokenizer)
    return model


def _architecture(module: Any) -> str:
    for kind in type(module).__mro__:
        if kind.__name__ in SUPPORTED_ARCHITECTURES:
            return kind.__name__
    raise ProbeError(
        f"TransformerLens does not know {type(module).__name__}: upgrade transformer-lens, or use another model."
    )


def _specimen(module: Any) -> Int[Tensor, "prompt position"]:
    longest = getattr(module.config.get_text_config(), "max_position_embeddings", None) or _POSITIONS
    vocabulary = len(module.get_input_embeddings().weight)
    shape = _PROMPTS, min(longest, _POSITIONS)
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).to(device_of(module))


def _merge_adapters(parent: nn.Module) -> None:
    """Puts a plain layer in the place of each of PEFT's, with the adapters that are switched on."""
    child: Any
    for name, child in list(parent.named_children()):
        if not hasattr(child, "disable_adapters") or isinstance(child, PreTrainedModel):
            _merge_adapters(child)
            continue
        try:
            setattr(parent, name, _merged(child))
        except (NotImplementedError, ValueError, TypeError) as error:
            raise ProbeError(
                f"The adapter on {name} cannot be merged into its weights, which the probes read ({error}): use one "
                "that can, such as a plain LoRA."
            ) from error


def _merged(layer: Any) -> nn.Module:
    plain = layer.original_module if hasattr(layer, "original_module") else layer.get_base_layer()
    if hasattr(plain, "weight"):
        # An adapter on the embedding does not change an output layer that is tied to it.
        plain.weight = nn.Parameter(plain.weight.clone())
    if layer.disable_adapters:
        return plain
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if not layer.merged:
        layer.merge()
    return plain


def _scale_queries(module: Any) -> None:
    """The bridge always divides GPT-2's scores by sqrt(d_head). Where the model does not, its queries grow to match."""
    if not isinstance(module, GPT2LMHeadModel) or module.config.scale_attn_weights:
        return
    module.config.scale_attn_weights = True
    for block in module.transformer.h:
        attention: Any = block.attn
        factor = attention.head_dim**0.5
        attention.c_attn.weight[:, : attention.embed_dim] *= factor
        attention.c_attn.bias[: attention.embed_dim] *= factor
        attention.scale_attn_weights = True
        if hasattr(attention, "scaling"):
            attention.scaling /= factor


def _logits(wrapped: nn.Module, tokens: Int[Tensor, "prompt position"]) -> Tensor:
    return wrapped(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits


def _jitter(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
    """By about one rounding."""
    noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)).to(embeddings)
    return embeddings * (1 + torch.finfo(embeddings.dtype).eps * noise)


def _error(found: Float[Tensor, "*shape"], expected: Float[Tensor, "*shape"]) -> Float[Tensor, ""]:
    """The largest, as a share of a logit's distance from the median plus the usual distance.

    The largest logit would be no measure: Pythia's untrained tokens lie hundreds below the rest.
    """
    ours, theirs = (logits.float() - logits.float().median(dim=-1, keepdim=True).values for logits in (found, expected))
    errors = (ours - theirs).abs() / (theirs.abs() + theirs.abs().median() + 1e-6)
    return errors.where(ours != theirs, 0).amax()


def _attach(model: Model, tokenizer: Any) -> None:
    """A tokenizer that comes to a finished bridge is left as it is. One that came sooner would be given a BOS."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.bos_token or tokenizer.unk_token
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos, model.cfg.tokenizer_appends_eos = detect_tokenizer_bos_eos(tokenizer)
    if tokenizer.bos_token is None and not model.cfg.tokenizer_prepends_bos:
        model.cfg.default_prepend_bos = False
