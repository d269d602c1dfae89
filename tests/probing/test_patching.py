import json

import pytest
import torch
from torch.testing import assert_close
from transformer_lens import patching

import mechicl
import probes
from probes.core.sites import SITES

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(scope="module")
def narrow(tiny):
    """Few heads, neurons and positions, since the references run the model once for each."""
    model = tiny(layers=3, pairs=3, d_model=16, heads=2, mlp_width=6, steps=1, p_bursty=0.0)
    rng = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if not name.startswith("encoder"):
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=rng)
    clean, corrupt = (mechicl.sample_episodes(model, "icl", 5, seed=seed, label_ranks=(1, 12)) for seed in (0, 1))
    return model, (clean.tokens, corrupt.tokens, clean.answers)


def mean_difference(answers):
    return lambda logits: -logits[:, -1].gather(1, answers).diff().mean()


@pytest.mark.parametrize(
    ("site", "by_position", "peer"),
    [
        ("resid_pre", None, "resid_pre"),
        ("resid_mid", None, "resid_mid"),
        ("attn_out", None, "attn_out"),
        ("mlp_out", None, "mlp_out"),
        ("z", None, "attn_head_out_all_pos"),
        ("q", None, "attn_head_q_all_pos"),
        ("k", None, "attn_head_k_all_pos"),
        ("v", None, "attn_head_v_all_pos"),
        ("pattern", None, "attn_head_pattern_all_pos"),
        ("k", True, "attn_head_k_by_pos"),
    ],
)
def test_values_are_transformer_lens_s(narrow, site, by_position, peer):
    model, (clean, corrupt, answers) = narrow
    with torch.no_grad():
        cache = model.run_with_cache(clean)[1]
        expected = getattr(patching, f"get_act_patch_{peer}")(model, corrupt, cache, mean_difference(answers))
    result = probes.patch_activations(model, clean, corrupt, answers, site, by_position=by_position, method="fast")
    assert expected.std() > 0.01
    assert_close(result.values, expected, **CLOSE)


@pytest.mark.parametrize("site", [name for name, site in SITES.items() if not site.is_scale])
@pytest.mark.parametrize("by_position", [False, True])
def test_fast_path_is_the_plain_one(narrow, site, by_position):
    model, (clean, corrupt, answers) = narrow
    # Short episodes with a shared prefix exercise the skipping, and keep the plain path quick.
    clean, corrupt = clean[:, :4], torch.cat([clean[:, :1], corrupt[:, 1:4]], dim=1)
    options = {"by_position": by_position, "layers": [1] if site == "neuron" else None}
    fast, plain = (
        probes.patch_activations(model, clean, corrupt, answers, site, method=method, **options)
        for method in ("fast", "plain")
    )
    assert plain.values.std() > 1e-3 or site.startswith("resid")
    assert fast.axes == plain.axes
    assert_close((fast.values, fast.low, fast.baselines), (plain.values, plain.low, plain.baselines), **CLOSE)


@pytest.mark.parametrize("method", ["fast", "plain"])
@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize("metric", ["logit_diff", "log_prob", "kl"])
def test_metrics_and_directions_by_hand(model, unrelated, method, direction, metric):
    clean, corrupt, answers = unrelated
    base, source = (corrupt, clean) if direction == "denoise" else (clean, corrupt)
    name = "blocks.1.hook_mlp_out"
    donor = model.run_with_cache(source)[1][name]
    patched = model.run_with_hooks(base, fwd_hooks=[(name, lambda x, hook: donor)])[:, -1].log_softmax(-1)
    original = model(clean)[:, -1].log_softmax(-1)
    right, wrong = patched.gather(1, answers).T
    expected = {"logit_diff": right - wrong, "log_prob": right, "kl": (original.exp() * (original - patched)).sum(-1)}
    options = {"by_position": False, "direction": direction, "metric": metric, "method": method}
    result = probes.patch_activations(model, *unrelated, "mlp_out", **options).select(layer=1)
    assert_close(result.values, expected[metric].mean(), **CLOSE)
    assert_close(result.high - result.values, 2.7764 * expected[metric].std() / 5**0.5, atol=1e-4, rtol=1e-3)


def test_results_do_not_depend_on_the_batch_size(model, unrelated):
    options = {"metric": "kl", "normalize": True}
    whole, split = (probes.patch_activations(model, *unrelated, "z", batch_size=size, **options) for size in (5, 2))
    assert_close((whole.values, whole.low), (split.values, split.low), **CLOSE)


def test_patching_everything_recovers_exactly_one(model, unrelated):
    result = probes.patch_activations(model, *unrelated, by_position=False, metric="kl", normalize=True)
    assert_close(result.values, torch.ones(3), **CLOSE)
    assert_close(result.high, torch.ones(3), atol=1e-3, rtol=0)


def test_a_model_s_own_hooks_are_honoured_and_kept(model, unrelated):
    before = probes.patch_activations(model, *unrelated, "z")
    model.add_hook("blocks.1.attn.hook_z", lambda z, hook: z * 0, is_permanent=True)
    after = probes.patch_activations(model, *unrelated, "z")
    assert before.values[1].std() > 0.01
    assert_close(after.values[1], after.baselines["corrupt"].expand(8))
    assert len(model.list_hooks()) == 1
    with pytest.raises(probes.ProbeError, match="hooks"):
        probes.patch_activations(model, *unrelated, "z", method="fast")


def twice(forward):
    return lambda self, x: 2 * forward(self, x)


def test_a_model_that_the_engine_would_get_wrong_takes_the_plain_path(model, unrelated):
    """Its structure passes for a known one, so only the check of its logits can tell."""
    mlp = model.blocks[0].mlp
    mlp.__class__ = type("MLP", (type(mlp),), {"forward": twice(type(mlp).forward), "__module__": "mechicl.model"})
    auto, plain = (probes.patch_activations(model, *unrelated, "z", method=method) for method in ("auto", "plain"))
    assert_close(auto.values, plain.values)
    with pytest.raises(probes.ProbeError, match="logits are not"):
        probes.attribute_edges(model, *unrelated, method="fast")
    graph = probes.Graph.of(model, 17)
    whole = probes.patch_edges(model, *unrelated, graph, {"all": graph.exists}, normalize=False)
    assert_close(whole.values[0], plain.baselines["clean"], **CLOSE)


def test_bad_input_is_refused(model, unrelated, unchecked):
    clean, corrupt, answers = unrelated
    for arguments, options, message in [
        ((clean, corrupt[:3], answers), {}, r"shapes \[5, 17\] and \[3, 17\]"),
        ((clean, corrupt[:, :9], answers), {}, "same length"),
        ((clean.float(), corrupt, answers), {}, "integer tensor"),
        ((clean, corrupt, answers[:, 0]), {}, r"\[5, 2\]"),
        ((clean, corrupt, answers - 100), {}, "outputs 0 to 69"),
        (unrelated, {"site": "resid"}, "use one of resid_pre"),
        (unrelated, {"layers": [3]}, "layers 0 to 2"),
        (unrelated, {"layers": []}, "layers 0 to 2"),
        (unrelated, {"metric": "loss"}, "logit_diff"),
        (unrelated, {"direction": "up"}, "denoise"),
        (unrelated, {"batch_size": 0}, "1 or more"),
        ((clean, clean, answers), {"normalize": True}, "too near zero"),
    ]:
        with pytest.raises(probes.ProbeError, match=message):
            probes.patch_activations(model, *arguments, **options)
    with pytest.raises(probes.ProbeError, match=r"model\.eval\(\)"):
        probes.patch_activations(model.train(), *unrelated)


def test_one_pair_has_values_and_no_interval(model):
    result = probes.patch_activations(model, *mechicl.sample_pairs(model, "swap-labels", 1).arguments, "z")
    assert result.values.isfinite().all()
    assert json.loads(result.to_json())["low"][0][0] is None


@pytest.mark.parametrize("into", ["q", "k", "v"])
def test_paths_are_transformer_lens_s(model, unrelated, into):
    clean, corrupt, answers = unrelated
    caches = [model.run_with_cache(tokens)[1] for tokens in (clean, corrupt)]
    expected = patching.get_act_patch_direct_path(model, corrupt, *caches, mean_difference(answers), 0, 5, into, False)
    for layer, head in [(1, 2), (2, 7)]:
        result = probes.patch_paths(model, *unrelated, f"L{layer}H{head}", into)
        assert_close(result.select(layer=0, component="H5").values, expected[layer, head], **CLOSE)


def test_paths_from_an_mlp_to_several_receivers_and_to_the_logits(model, unrelated):
    clean, corrupt, answers = unrelated
    change = model.run_with_cache(clean)[1]["mlp_out", 0] - model.run_with_cache(corrupt)[1]["mlp_out", 0]
    several = probes.patch_paths(model, *unrelated, ["L1H3", "L2H3"], "k").select(layer=0, component="MLP")
    direct = probes.patch_paths(model, *unrelated).select(layer=0, component="MLP")
    model.set_use_split_qkv_input(True)
    keys = [
        (f"blocks.{layer}.hook_k_input", lambda x, hook: x + change[:, :, None] * torch.eye(8)[3, :, None])
        for layer in (1, 2)
    ]
    final = [("blocks.2.hook_resid_post", lambda x, hook: x + change)]
    for result, hooks in [(several, keys), (direct, final)]:
        assert_close(result.values, mean_difference(answers)(model.run_with_hooks(corrupt, fwd_hooks=hooks)), **CLOSE)
