"""Language models of several architectures, with a few random weights."""

from functools import cache

import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

VOCABULARY = 40
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
ARCHITECTURES = {
    "classic": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}),
    "parallel and rotary": ("GPTNeoXForCausalLM", _SIZES | {"rotary_pct": 0.5}),
    "gated, grouped and RMS": ("LlamaForCausalLM", _SIZES | {"num_key_value_heads": 2}),
}

_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_NEO = {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]}
AWKWARD = {
    "local window": ("GPTNeoForCausalLM", _NEO | {"window_size": 3, "bos_token_id": 0, "eos_token_id": 0}),
    "two-way, post-LN": ("BertForMaskedLM", _SIZES),
    "norms after sublayers, soft cap": ("Gemma2ForCausalLM", _GROUPED | {"final_logit_softcapping": 2.0}),
    "norms on queries and keys": ("Qwen3ForCausalLM", _GROUPED),
    "no norm before sublayers": ("Olmo2ForCausalLM", _GROUPED),
    "gated heads": ("Qwen3_5ForCausalLM", _GROUPED | {"layer_types": ["full_attention"] * 2}),
    "ALiBi, norm on embeddings": ("BloomForCausalLM", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "scaled outputs": ("GraniteForCausalLM", _GROUPED | {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "one key, one norm": ("FalconForCausalLM", {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}),
    "experts": ("MixtralForCausalLM", _SIZES | {"num_key_value_heads": 2, "num_local_experts": 2}),
    "flat MLPs": ("OPTForCausalLM", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
}


def build_anew(name):
    architecture, sizes = (ARCHITECTURES | AWKWARD)[name]
    kind = getattr(transformers, architecture)
    return bridge(_randomised(kind, kind.config_class(vocab_size=VOCABULARY, attn_implementation="eager", **sizes)))


def unwrapped(family, **settings):
    """A Hugging Face model of any family. The same arguments give the same weights."""
    usual = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, attn_implementation="eager", **_SIZES | usual | settings)
    return _randomised(transformers.AutoModelForCausalLM.from_config, config)


def bridge(module):
    return build_bridge_from_module(module, type(module).__name__, hf_config=module.config).eval()


def _randomised(kind, config):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        module = kind(config).eval()
        for parameter in module.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return module


build = cache(build_anew)


def prompts(n=4, length=5):
    """The two runs share their first token."""
    clean, corrupt = torch.randint(1, VOCABULARY, (2, n, length), generator=torch.Generator().manual_seed(1))
    corrupt[:, 0] = clean[:, 0]
    return clean, corrupt, torch.arange(2 * n).view(n, 2)
