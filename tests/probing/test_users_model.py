"""The model that a probe measures is the user's, with its hooks, adapters and settings."""

import peft
import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from sae_lens.saes.sae import SAEMetadata
from tiny_models import bridge, prompts, unwrapped
from torch import nn
from torch.testing import assert_close

import mechicl
import probes
from probes.backends.weights.known import FAMILIES

CLEAN, CORRUPT, ANSWERS = prompts()
CLOSE = {"atol": 2e-4, "rtol": 1e-3}
STREAM = "blocks.1.hook_resid_pre"
SETTINGS = {"opt": {"ffn_dim": 24, "word_embed_proj_dim": 32}, "gemma": {"head_dim": 8}}
GROUPED = {"num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def differences(logits):
    return -logits[:, -1].gather(1, ANSWERS).diff()[:, 0]


def unsteered(lm, tokens=CLEAN, **options):
    """Each episode's logit difference, as the default backend has it."""
    width = lm.cfg.d_model
    return probes.steer(
        lm, tokens, ANSWERS, STREAM, torch.zeros(width), [0], keep_episodes=True, **options
    ).per_episode.flatten()


def adapted(family, targets, kind=peft.LoraConfig, **settings):
    settings = {"r": 4, "init_lora_weights": False} | settings if kind is peft.LoraConfig else settings
    module = unwrapped(family)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return peft.get_peft_model(module, kind(target_modules=targets, **settings)).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_of_the_fast_path_gives_the_unwrapped_model_s_values(family):
    settings = SETTINGS.get(family, {})
    if family in ("gemma", "llama", "mistral", "olmo", "phi3", "qwen2", "stablelm", "starcoder2"):
        settings = settings | GROUPED
    lm = bridge(unwrapped(family, **settings))
    assert_close(unsteered(lm, method="fast"), differences(unwrapped(family, **settings)(CLEAN).logits), **CLOSE)
    fast, plain = (probes.patch_activations(lm, CLEAN, CORRUPT, ANSWERS, "z", method=m) for m in ("fast", "plain"))
    assert_close(fast.values, plain.values, **CLOSE)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mistral", {"sliding_window": 4} | GROUPED, "window of 4"),
        ("olmo", {"clip_qkv": 1e3}, "clip_qkv"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"hidden_act": "relu6"}, "ReLU6"),
        ("gemma2", {"head_dim": 8} | GROUPED, "Gemma2"),
    ],
)
def test_a_setting_that_may_act_only_on_other_prompts_takes_the_plain_path(family, settings, cause):
    lm = bridge(unwrapped(family, **settings))
    assert_close(unsteered(lm), differences(unwrapped(family, **settings)(CLEAN).logits), **CLOSE)
    with pytest.raises(probes.ProbeError, match=cause):
        unsteered(lm, method="fast")


def silence(output):
    """Only in the last episode of the whole batch, which a trial on one or two would never see."""
    return output * (torch.arange(len(output)) != len(CLEAN) - 1).view(-1, *[1] * (output.ndim - 1))


class Silenced(nn.Linear):
    def forward(self, x):
        return silence(super().forward(x))


def by_hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: silence(output))


def by_forward(layer):
    forward = layer.original_component.forward
    layer.original_component.forward = lambda x: silence(forward(x))


def by_subclass(layer):
    layer.original_component.__class__ = Silenced


@pytest.mark.parametrize("alter", [by_hook, lambda layer: by_hook(layer.original_component), by_forward, by_subclass])
def test_a_change_that_acts_on_a_later_prompt_is_measured(alter):
    lm = bridge(unwrapped("llama"))
    intact = differences(lm(CLEAN))
    alter(lm.blocks[0].mlp.out)
    assert (differences(lm(CLEAN)) - intact).abs().max() > 0.05
    assert_close(unsteered(lm), differences(lm(CLEAN)), **CLOSE)


def test_so_is_a_hook_of_a_context_that_fits_only_the_whole_batch():
    lm = bridge(unwrapped("llama"))
    scales = torch.tensor([1.0, 1, 1, 0])[:, None, None]
    with lm.hooks([("blocks.0.hook_mlp_out", lambda x, hook: x * scales)]):
        assert_close(unsteered(lm), differences(lm(CLEAN)), **CLOSE)
    with lm.hooks([("unembed.hook_out", lambda x, hook: x * (torch.arange(x.shape[1]) > 0)[:, None])]):
        assert_close(probes.last_logits(lm, CLEAN), lm(CLEAN)[:, -1], **CLOSE)


def test_a_hook_on_the_output_layer_is_no_weight():
    lm = bridge(unwrapped("llama"))
    by_hook(lm.unembed.original_component)
    with pytest.raises(probes.ProbeError, match="hook on unembed"):
        probes.copying_scores(lm)


def test_an_attention_of_one_s_own_that_the_bridge_skips_is_refused():
    module = unwrapped("llama")
    for part in (module, module.model.layers[0].self_attn):
        part.__class__ = type("Mine", (type(part),), {})
    with pytest.raises(probes.ProbeError, match="never calls the Mine"):
        probes.load_model(module)


def test_so_is_a_hook_on_every_module():
    lm = bridge(unwrapped("llama"))
    target = lm.blocks[0].mlp.out
    with nn.modules.module.register_module_forward_hook(lambda module, _, x: silence(x) if module is target else None):
        assert_close(unsteered(lm), differences(lm(CLEAN)), **CLOSE)


def test_edges_refuse_a_hook_that_their_projections_would_overwrite():
    lm = bridge(unwrapped("llama"))
    by_hook(lm.blocks[1].attn.v.original_component)
    with pytest.raises(probes.ProbeError, match="hooks"):
        probes.attribute_edges(lm, CLEAN, CORRUPT, ANSWERS)
    with pytest.raises(probes.ProbeError, match="would miss the hook"):
        probes.copying_scores(lm)


def test_a_clamp_takes_the_plain_path(tiny):
    model = tiny(clamp="match", steps=1)
    pairs = mechicl.sample_pairs(model, "swap-labels", 2, label_ranks=(1, 12))
    with pytest.raises(probes.ProbeError, match="does not say that it is one"):
        probes.patch_activations(model, *pairs.arguments, method="fast")


@pytest.mark.parametrize(
    ("family", "target"), [("gpt2", "c_attn"), ("gpt_neox", "query_key_value"), ("phi3", "gate_up_proj")]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_that_the_bridge_drops_is_refused(family, target):
    lm = bridge(adapted(family, [target]).get_base_model())
    for call in (unsteered, probes.copying_scores, lambda lm: probes.last_logits(lm, CLEAN)):
        with pytest.raises(probes.ProbeError, match="merge_and_unload"):
            call(lm)


def test_so_is_a_hook_that_it_drops():
    module = unwrapped("gpt2")
    by_hook(module.transformer.h[0].attn.c_attn)
    with pytest.raises(probes.ProbeError, match="never calls"):
        probes.attribute_logits(bridge(module), CLEAN, ANSWERS)


@pytest.mark.parametrize(("family", "setting"), [("gpt2", "scale_attn_weights"), ("gpt_neox", "is_causal")])
def test_so_is_a_setting_that_it_ignores(family, setting):
    with pytest.raises(probes.ProbeError, match=setting):
        probes.attribute_logits(bridge(unwrapped(family, **{setting: False})), CLEAN, ANSWERS)


def test_so_is_an_adapter_that_only_its_wrapper_switches_on():
    module = adapted("llama", ["q_proj"], alora_invocation_tokens=[3], task_type="CAUSAL_LM").get_base_model()
    with pytest.raises(probes.ProbeError, match="activated LoRA"):
        probes.last_logits(bridge(module), CLEAN)


@pytest.mark.parametrize(
    ("targets", "settings"),
    [
        (["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head", "embed_tokens"], {}),
        (["q_proj", "o_proj"], {"use_dora": True}),
        (["k_proj", "v_proj"], {"kind": peft.IA3Config, "feedforward_modules": [], "init_ia3_weights": False}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_unmerged_adapter_gives_the_merged_model_s_values(targets, settings):
    def values(lm):
        return [
            *(probes.composition_scores(lm, into).values for into in "qkv"),
            probes.copying_scores(lm).values,
            probes.attribute_logits(lm, CLEAN, ANSWERS, "neuron").values,
            probes.logit_lens(lm, CLEAN, ANSWERS).values,
            probes.patch_paths(lm, CLEAN, CORRUPT, ANSWERS, "L1H2", "k").values,
        ]

    merged = values(bridge(adapted("llama", targets, **settings).merge_and_unload()))
    assert (merged[1] - probes.composition_scores(bridge(unwrapped("llama")), "k").values).nan_to_num().max() > 0.005
    assert_close(
        values(bridge(adapted("llama", targets, **settings).get_base_model())), merged, equal_nan=True, **CLOSE
    )


def test_a_layer_that_is_not_linear_has_no_weights_to_read():
    class Clipped(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(-50, 50)

    lm = bridge(unwrapped("llama"))
    lm.blocks[0].attn.q.original_component.__class__ = Clipped
    with pytest.raises(probes.ProbeError, match="not linear"):
        probes.composition_scores(lm, "q")


def test_training_mode_is_refused_by_the_building_blocks_too():
    lm = bridge(unwrapped("gpt2")).train()
    for call in (lambda: probes.last_logits(lm, CLEAN), lambda: probes.record(lm, CLEAN, STREAM)):
        with pytest.raises(probes.ProbeError, match=r"model\.eval"):
            call()


def test_a_short_prompt_beside_long_ones_under_longrope_is_as_alone():
    rope = {"rope_theta": 100.0, "rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    limit = {"original_max_position_embeddings": 4}
    settings = limit | {"max_position_embeddings": 32, "rope_parameters": rope | limit}
    lm = bridge(unwrapped("phi3", **settings))
    mask = torch.ones_like(CLEAN)
    mask[2, :2] = mask[1, :4] = 0
    alone = unwrapped("phi3", **settings)(CLEAN[2:3, 2:]).logits[0, -1]
    assert_close(probes.last_logits(lm, CLEAN, attention_mask=mask)[2], alone, **CLOSE)
    with pytest.raises(probes.ProbeError, match="each length by itself"):
        probes.record(lm, CLEAN, STREAM, attention_mask=mask)


def test_latent_attention_falls_back_to_the_hooks():
    ranks = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    lm = bridge(unwrapped("deepseek_v3", num_key_value_heads=4, first_k_dense_replace=2, **ranks))
    assert_close(unsteered(lm), differences(lm(CLEAN)), **CLOSE)
    for call in (probes.patch_paths, lambda lm, clean, _, answers: probes.attribute_logits(lm, clean, answers)):
        with pytest.raises(probes.ProbeError):
            call(lm, CLEAN, CORRUPT, ANSWERS)


@pytest.mark.parametrize(
    "hook", ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post", "blocks.0.hook_mlp_out", "blocks.0.attn.hook_z"]
)
def test_an_autoencoder_with_its_error_term_changes_no_probe(hook):
    def values(lm):
        return [
            probes.logit_lens(lm, CLEAN, ANSWERS).values,
            probes.steer(lm, CLEAN, ANSWERS, hook, torch.linspace(-1, 1, 32), positions=None).values,
            probes.ablate(lm, CLEAN, ANSWERS, ["L0H1", "L0MLP"]).values,
            probes.attribute_logits(lm, CLEAN, ANSWERS).values,
        ]

    lm = SAETransformerBridge._from_bridge(bridge(unwrapped("gpt2")))
    intact = values(lm)
    lm.add_sae(StandardSAE(StandardSAEConfig(d_in=32, d_sae=48, metadata=SAEMetadata(hook_name=hook))), True)
    assert_close(values(lm), intact, **CLOSE)
