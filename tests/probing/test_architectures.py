"""Patching, paths and edges in language models, against a rerun that knows only each model's own modules."""

from itertools import product

import pytest
import torch
from tiny_models import ARCHITECTURES, build, prompts
from torch.testing import assert_close

import probes
from probes.circuits.edge_patching import EdgePatcher
from probes.core.contrast import Contrast

CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.fixture(params=ARCHITECTURES)
def lm(request):
    return build(request.param)


AFTER_SUBLAYERS = "norms after sublayers, soft cap", "no norm before sublayers", "scaled outputs"
WAYS = [*product(ARCHITECTURES, ["fast", "plain"]), *product(AFTER_SUBLAYERS, ["plain"])]
each_way = pytest.mark.parametrize(("lm", "method"), WAYS, indirect=["lm"])


def difference(logits, answers):
    return -logits.gather(1, answers).diff()[:, 0]


def output_change(lm, clean, corrupt, *senders):
    """What reaches the stream, beyond the corrupt run's, when the MLP or some heads of layer 0 are made clean."""
    z = "blocks.0.attn.hook_z"
    name = "blocks.0.hook_mlp_out" if senders == ("MLP",) else "blocks.0.hook_attn_out"
    new, old = (probes.record(lm, tokens, [name, z])[1] for tokens in (clean, corrupt))
    if senders != ("MLP",):
        chosen = torch.tensor([[f"H{head}" in senders] for head in range(4)])
        mixed = new[z].where(chosen, old[z])
        new = probes.record(lm, corrupt, [name], [(z, lambda _: mixed)])[1]
    return new[name] - old[name]


def rerun(lm, corrupt, change, receiver, into):
    """The receiver's output comes from a run in which all that shares its kind of input heard the change."""
    if receiver == "logits":
        return probes.last_logits(lm, corrupt, [("blocks.1.hook_resid_post", lambda x: x + change)])
    if receiver == "L1MLP":
        block = lm.blocks[1]
        cache = probes.record(lm, corrupt, ["blocks.1.hook_resid_pre", "blocks.1.hook_attn_out"])[1]
        stream = cache["blocks.1.hook_resid_pre"] if lm.cfg.parallel_attn_mlp else sum(cache.values())
        before, after = (getattr(block, name, None) or torch.nn.Identity() for name in ("ln2", "ln2_post"))
        output = after(block.mlp(before(stream + change))) * getattr(lm.original_model.config, "residual_multiplier", 1)
        return probes.last_logits(lm, corrupt, [("blocks.1.hook_mlp_out", lambda _: output)])
    part = f"blocks.1.attn.hook_{into}"
    z = "blocks.1.attn.hook_z"
    heard = probes.record(lm, corrupt, [part], [("blocks.1.hook_resid_pre", lambda x: x + change)])[1][part]
    new = probes.record(lm, corrupt, [z], [(part, lambda _: heard)])[1][z]
    chosen = (torch.arange(4) == int(receiver[-1]))[:, None]
    return probes.last_logits(lm, corrupt, [(z, lambda old: new.where(chosen, old))])


@pytest.mark.parametrize(
    ("receiver", "into"), [("L1H1", "q"), ("L1H2", "k"), ("L1H3", "v"), ("L1MLP", None), ("logits", None)]
)
@each_way
@torch.no_grad()
def test_a_path_is_a_rerun_with_one_input_changed(lm, receiver, into, method):
    clean, corrupt, answers = prompts()
    result = probes.patch_paths(lm, clean, corrupt, answers, receiver, into, method=method, keep_episodes=True)
    for sender in ("H1", "MLP"):
        expected = difference(rerun(lm, corrupt, output_change(lm, clean, corrupt, sender), receiver, into), answers)
        assert (expected - difference(lm(corrupt)[:, -1], answers)).abs().max() > 0.002
        assert_close(result.select(layer=0, component=sender).per_episode, expected, **CLOSE)


@each_way
@torch.no_grad()
def test_a_chain_of_edges_carries_what_a_rerun_does(lm, method):
    clean, corrupt, answers = prompts()
    graph = probes.Graph.of(lm, 5, {"all": torch.ones(5, dtype=torch.bool)})
    chain = [("embed", f"L0H1.{part}") for part in "qkv"] + [("L0H1", "L1H2.k"), ("L1H2", "logits")]
    if not lm.cfg.parallel_attn_mlp:
        chain += [("L1H2", "L1MLP")]
    chain += [("L1MLP", "logits")]
    circuits = {"chain": graph.mask([probes.Edge(*edge, "all") for edge in chain]), "all": graph.exists}
    result = probes.patch_edges(
        lm, clean, corrupt, answers, graph, circuits, normalize=False, method=method, keep_episodes=True
    )
    expected = rerun(lm, corrupt, output_change(lm, clean, corrupt, "H1"), "L1H2", "k"), lm(clean)[:, -1]
    assert_close(result.per_episode.T, torch.stack([difference(logits, answers) for logits in expected]), **CLOSE)


@pytest.mark.parametrize(("receiver", "into"), [("L1H1", "q"), ("L1H2", "k"), ("L1H3", "v"), ("L1MLP", None)])
@each_way
@torch.no_grad()
def test_an_edge_s_score_is_the_slope_of_its_path(lm, receiver, into, method):
    clean, corrupt, answers = prompts()
    scores = probes.attribute_edges(lm, clean, corrupt, answers, steps=0, method=method)
    found = scores.select(source="L0H1", destination=f"{receiver}.{into}" if into else receiver).values.nansum()
    change = 0.02 * output_change(lm, clean, corrupt, "H1")
    up, down = (difference(rerun(lm, corrupt, step, receiver, into), answers).mean() for step in (change, -change))
    assert found.abs() > 3e-4
    assert_close(found, (up - down) / 0.04, atol=2e-5, rtol=0.02)


@pytest.mark.parametrize("lm", AFTER_SUBLAYERS, indirect=True)
@torch.no_grad()
def test_an_input_hears_the_norm_of_its_own_heads_and_a_dead_end_changes_nothing(lm):
    clean, corrupt, answers = prompts()
    graph = probes.Graph.of(lm, 5)
    fed = [("embed", f"L0H{head}.{part}") for head in range(4) for part in "qkv"]
    edges = [*fed, ("L0H1", "L1H2.k"), ("L0H3", "L1H2.k"), ("L0H0", "L1H1.k")]
    mask = graph.mask([probes.Edge(*edge, at) for edge in edges for at in range(5)])
    # L1H1 is run for its edge to the MLP, which leads nowhere.
    weights = (mask | graph.mask([probes.Edge("L1H2", "logits", 4), probes.Edge("L1H1", "L1MLP", 4)])).float()
    patcher = EdgePatcher(Contrast(lm, clean, corrupt, None, "logit_diff", answers), graph, "auto", None)
    found = patcher.rerunner(graph.exists, weights)(0, patcher.runs(0))
    # The last MLP does not hear L1H2.
    still = probes.record(lm, corrupt, ["blocks.1.hook_mlp_out"])[1]["blocks.1.hook_mlp_out"]
    with lm.hooks([("blocks.1.hook_mlp_out", lambda x, hook: still)]):
        expected = rerun(lm, corrupt, output_change(lm, clean, corrupt, "H1", "H3"), "L1H2", "k")
    assert (expected - lm(corrupt)[:, -1]).abs().max() > 0.002
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("lm", AFTER_SUBLAYERS, indirect=True)
@torch.no_grad()
def test_a_layer_s_heads_and_neurons_share_out_what_it_adds_to_the_stream(lm):
    clean, _, answers = prompts()
    names, parts, _ = probes.logit_parts(lm, clean, answers, "neuron")
    hooks = ["blocks.0.hook_attn_out", "blocks.0.hook_mlp_out", "blocks.1.hook_resid_post"]
    *added, last = (x[:, -1:] for x in probes.record(lm, clean, hooks)[1].values())
    for kind, output in zip("HN", added, strict=True):
        normed = lm.ln_final(1e3 * output) * output.norm(dim=2, keepdim=True) / last.norm(dim=2, keepdim=True)
        logits = normed[:, 0] @ lm.W_U / getattr(lm.original_model.config, "logits_scaling", 1)
        own = [name.startswith(f"L0{kind}") for name in names]
        assert_close(parts[own].sum(dim=0), difference(logits, answers), **CLOSE)


def test_a_parallel_block_has_no_edge_from_its_heads_to_its_mlp():
    edge = probes.Edge("L0H0", "L0MLP", 0)
    assert probes.Graph.of(build("classic"), 2).mask([edge]).any()
    with pytest.raises(probes.ProbeError, match="no edge"):
        probes.Graph.of(build("parallel and rotary"), 2).mask([edge])


def test_the_search_runs(lm):
    clean, corrupt, answers = (part[:1] for part in prompts())
    graph = probes.Graph.of(lm, 5, {"all": torch.ones(5, dtype=torch.bool)})
    circuit = probes.find_circuit(lm, clean, corrupt, answers, graph, keep=0.6, trials=2)
    assert 0 < circuit.size < circuit.graph.exists.sum()
    assert probes.patch_edges(lm, clean, corrupt, answers, circuit.graph, {"found": circuit.mask}).values >= 0.6


def test_a_stream_that_is_no_sum_is_refused(model, unrelated):
    model.add_hook("blocks.1.hook_resid_post", lambda x, hook: x.tanh(), is_permanent=True)
    with pytest.raises(probes.ProbeError, match="sum of the heads"):
        probes.patch_paths(model, *unrelated)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize(("receivers", "into"), [("logits", None), (["L1H2", "L2H0", "L1MLP"], "k"), ("L2MLP", None)])
def test_fast_paths_are_the_plain_ones(model, unrelated, receivers, into, direction):
    clean, corrupt, answers = unrelated
    arguments = clean[:, :7], torch.cat([clean[:, :2], corrupt[:, 2:7]], dim=1), answers, receivers, into
    places = {"sender_positions": [1, 3, -1], "receiver_positions": None if receivers == "logits" else [4, -1]}
    fast, plain = (
        probes.patch_paths(model, *arguments, method=m, direction=direction, **places) for m in ("fast", "plain")
    )
    assert_close(fast.values, plain.values, equal_nan=True, **CLOSE)


def test_fast_edges_are_the_plain_ones(model, unrelated):
    clean, corrupt, answers = unrelated
    arguments = clean[:, :6], torch.cat([clean[:, :2], corrupt[:, 2:6]], dim=1), answers, probes.Graph.of(model, 6)
    lots = torch.rand(arguments[-1].exists.shape, generator=torch.Generator().manual_seed(0))
    circuits = {str(share): arguments[-1].exists & (lots < share) for share in (0.02, 0.5)}
    fast, plain = (
        (
            probes.attribute_edges(model, *arguments, steps=2, method=method).values,
            probes.patch_edges(model, *arguments, circuits, metric="kl", normalize=False, method=method).values,
        )
        for method in ("fast", "plain")
    )
    assert_close(fast, plain, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "mlp_out", "z", "q", "k", "v", "pattern", "neuron"])
def test_fast_patching_is_the_plain_one_on_language_models(lm, site):
    options = {"by_position": site != "neuron", "keep_episodes": True, "layers": 0 if site == "neuron" else None}
    fast, plain = (probes.patch_activations(lm, *prompts(2, 3), site, method=m, **options) for m in ("fast", "plain"))
    assert plain.values.std() > 0.002
    assert_close(fast.per_episode, plain.per_episode, **CLOSE)


def test_rotary_angles_that_change_with_the_length_go_through_the_hooks(monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    architecture, sizes = ARCHITECTURES["gated, grouped and RMS"]
    sizes = sizes | {"rope_parameters": rope | {"original_max_position_embeddings": 4, "factor": 2.0}}
    monkeypatch.setitem(ARCHITECTURES, "long", (architecture, sizes))
    with pytest.raises(probes.ProbeError, match="depend on the prompt's length"):
        probes.patch_activations(build("long"), *prompts(), "z", method="fast")
