"""The probes on a language model, through TransformerBridge."""

import pytest
import torch
from torch.testing import assert_close
from transformer_lens import TransformerBridge, patching

import probes

pytestmark = pytest.mark.slow
CLOSE = {"atol": 2e-3, "rtol": 0}


@pytest.fixture(scope="module")
def gpt(fetch):
    return TransformerBridge.boot_transformers(fetch("distilbert/distilgpt2"), device="cpu").eval()


@pytest.fixture(scope="module")
def pair(gpt):
    clean, corrupt = (gpt.to_tokens(f"{name} said that", prepend_bos=False) for name in ("Mary", "John"))
    return clean, corrupt, torch.tensor([[gpt.to_single_token(" she"), gpt.to_single_token(" he")]])


def difference(answers):
    return lambda logits: logits[0, -1, answers[0, 0]] - logits[0, -1, answers[0, 1]]


@pytest.mark.parametrize(("site", "peer"), [("resid_pre", "resid_pre"), ("z", "attn_head_out_all_pos")])
def test_patching_one_pair_gives_transformer_lens_s_values(gpt, pair, site, peer):
    clean, corrupt, answers = pair
    with torch.no_grad():
        expected = getattr(patching, f"get_act_patch_{peer}")(
            gpt, corrupt, gpt.run_with_cache(clean)[1], difference(answers)
        )
    assert expected.std() > 0.05
    assert_close(probes.patch_activations(gpt, *pair, site, method="fast").values, expected, **CLOSE)
    assert_close(probes.patch_activations(gpt, *pair, site, method="plain", layers=4).values, expected[4:5], **CLOSE)


@pytest.mark.parametrize("site", ["resid_post", "attn_out", "mlp_out", "q", "k", "v", "pattern"])
def test_other_sites_agree_between_the_weights_and_the_hooks(gpt, pair, site):
    fast, plain = (probes.patch_activations(gpt, *pair, site, method=method, layers=3) for method in ("fast", "plain"))
    assert_close(fast.values, plain.values, **CLOSE)


def test_resid_mid_is_right_from_the_weights_and_refused_through_the_hook(gpt, pair):
    result = probes.patch_activations(gpt, *pair, "resid_mid", by_position=False)
    assert_close(result.values, result.baselines["clean"].expand(6), **CLOSE)
    with pytest.raises(probes.ProbeError, match="does not replace"):
        probes.patch_activations(gpt, *pair, "resid_mid", method="plain")


def test_the_other_probes(gpt, pair):
    clean, corrupt, answers = pair
    real, other = (difference(answers)(gpt(tokens)).detach() for tokens in (clean, corrupt))
    for by in ("head", "neuron", "position"):
        assert_close(probes.attribute_logits(gpt, clean, answers, by).values.sum(), real, **CLOSE)
    assert_close(probes.logit_lens(gpt, clean, answers).values[-1], real, **CLOSE)
    noised = probes.patch_activations(gpt, *pair, "z", direction="noise", layers=4).select(layer=4, head=3)
    assert_close(
        probes.ablate(gpt, clean, answers, "L4H3", mode="resample", reference_tokens=corrupt).values,
        noised.values,
        **CLOSE,
    )
    assert_close(probes.attribute_tokens(gpt, clean, answers, corrupt).values.sum(), real - other, atol=0.02, rtol=0)
    graph = probes.Graph.of(gpt, 3)
    assert_close(probes.patch_edges(gpt, *pair, graph, {"all": graph.exists}).values, torch.ones(1), **CLOSE)
    previous = probes.attention_scores(gpt, clean, torch.eye(3, dtype=torch.bool).roll(1, 0).tril()).select(
        measure="attention"
    )
    assert_close(previous.values[2], gpt.run_with_cache(clean)[1]["pattern", 2][0].diagonal(-1, 1, 2).mean(-1), **CLOSE)
