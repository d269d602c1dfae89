"""The ranking of edges and a circuit's tests, on planted circuits."""

import pickle
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from tiny_models import bridge, unwrapped
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

import mechicl
import probes
from benchmarks.planted import pointer_circuit, pointer_prompts
from probes.circuits.edge_attribution_patching import edge_slopes, edge_strengths
from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.faint_edges import with_faint_edges
from probes.circuits.graph import places_by
from probes.circuits.nested_masks import connected_first
from probes.circuits.scrutiny import profile
from probes.core.contrast import Contrast


def setting(redundant, negative, n=30):
    planted = pointer_circuit(redundant, negative, seed=7)
    graph = probes.Graph.of(planted.model, 4, {"all": torch.ones(4, dtype=torch.bool)})
    return (planted.model, *pointer_prompts(n, 0)), graph, [probes.Edge(*edge, "all") for edge in planted.edges]


def test_the_ranking_begins_with_the_planted_edges_and_they_are_stable():
    task, graph, edges = setting(False, True)
    ranking = probes.rank_edges(*task, graph, updates=25, stability=True)
    circuit = ranking.circuit(5)
    larger = ranking.circuit(40)
    assert circuit.mask.equal(graph.mask(edges)) and circuit.stable.equal(circuit.mask)
    assert circuit.overlap == {"seeds": 1, "halves": 1} and larger.overlap["halves"] < 1
    assert circuit.tests.verdict.count("that the search did not see") and not circuit.tests.doubts
    assert (circuit.mask <= larger.mask).all() and larger.size == 40 and ranking.strongest(10**30).equal(graph.exists)
    assert_close(ranking.curve.values[:, [0, -1]], torch.tensor([[0.0, 1.0]] * 2), atol=1e-3, rtol=0)
    assert pickle.loads(pickle.dumps(ranking)).circuit(5).mask.equal(circuit.mask)
    assert {arrow.get_alpha() for arrow in larger.plot().axes[0].patches} >= {1, 0.25}


@pytest.mark.slow
def test_learning_improves_on_its_start_and_padding_changes_nothing():
    (lm, clean, corrupt, answers), graph, _ = setting(True, True)
    start, learned = (probes.rank_edges(lm, clean, corrupt, answers, graph, updates=n, held_out=0) for n in (0, 60))
    left = [sum(each.circuit(size).tests.kl_left for size in (5, 7, 10)) for each in (start, learned)]
    assert left[1] < left[0]
    padded = [torch.nn.functional.pad(tokens, (2, 0)) for tokens in (clean, corrupt, torch.ones_like(clean))]
    again = probes.rank_edges(lm, *padded[:2], answers, graph, updates=60, held_out=0, attention_mask=padded[2])
    assert again.strongest(10).equal(learned.strongest(10))


@pytest.mark.parametrize(("redundant", "negative"), [(True, False), (False, True)])
def test_the_searches_keep_what_a_faithful_circuit_could_do_without(redundant, negative):
    task, graph, edges = setting(redundant, negative, n=20)
    assert probes.rank_edges(*task, graph, updates=25).strongest(5).equal(graph.mask(edges))
    assert probes.find_circuit(*task, graph, trials=4).mask.equal(graph.mask(edges))
    assert probes.find_circuit(*task, graph, trials=4, objective="metric").size == 3


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_an_edge_s_slope_is_eap_from_the_clean_run(family):
    lm = bridge(unwrapped(family, num_key_value_heads=2, head_dim=8))
    clean, corrupt = torch.randint(3, 20, (2, 6, 5), generator=torch.Generator().manual_seed(0))
    answers, graph = torch.tensor([[3, 4]] * 6), probes.Graph.whole(lm)
    patcher = EdgePatcher(Contrast(lm, clean, corrupt, None, "logit_diff", answers), graph, "auto", batch_size=2)
    back = probes.attribute_edges(lm, corrupt, clean, answers, graph, steps=0)
    change = (lm(clean) - lm(corrupt))[:, -1, 3:5].diff().abs().mean().detach()
    slopes = probes.exact(edge_slopes)(patcher, [0, 1, 2])
    assert_close(slopes, -back.values.nan_to_num(0) / change, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("probe", [partial(probes.rank_edges, updates=2), partial(probes.attribute_edges, steps=0)])
def test_a_finite_metric_without_a_finite_slope_is_refused(probe):
    def signed_root(logits, answers):
        difference = -logits.gather(1, answers).diff()[:, 0]
        return torch.where(difference > 0, difference.sqrt(), -(-difference).sqrt())

    task, graph, _ = setting(False, False)
    with pytest.raises(probes.ProbeError, match="gradient is NaN"):
        probe(*task, graph, metric=signed_root)


def test_no_share_of_the_kl_is_given_where_the_empty_circuit_has_none():
    (lm, clean, corrupt, answers), graph, _ = setting(False, False)
    circuit = probes.rank_edges(lm, clean, corrupt, answers, graph, updates=0).circuit(5)
    faint = replace(circuit.tests, kl=replace(circuit.tests.kl, baselines={"empty": torch.tensor(-1e-8)}))
    assert "an unknown share" in faint.verdict and "an unknown share" not in circuit.tests.verdict


@probes.exact
def test_faint_edges_join_so_that_the_metric_stays_at_the_model_s():
    model = mechicl.load("omniglot-zipf-2l")
    graph = probes.Graph.of(model, 17)
    task = mechicl.sample_pairs(model, "swap-images", 32).arguments
    patcher = EdgePatcher(Contrast(model, *task[:2], None, "logit_diff", task[2]), graph, "auto", 16, 10**9)
    strengths = edge_strengths(patcher, by_kl=False)
    start = places_by(-strengths)
    tilted = with_faint_edges(patcher, start, 100, strengths, 2, torch.Generator().manual_seed(0))
    assert tilted[start < 100].equal(start[start < 100])
    assert tilted[strengths > 0].sort().values.equal(torch.arange(int((strengths > 0).sum())))
    circuits = [{str(size): graph.exists & (order < size) for size in (200, 300, 400)} for order in (start, tilted)]
    before, after = ((1 - probes.patch_edges(model, *task, graph, each).values).abs() for each in circuits)
    assert (after < before - 0.05).all()


def test_an_edge_waits_for_its_path():
    _, graph, _ = setting(False, False)
    priority = torch.rand(graph.exists.shape, generator=torch.Generator().manual_seed(0))
    places = connected_first(graph, places_by(-priority))
    for size in (10, 25, 60):
        whole = graph.connected(priority >= priority[graph.exists].topk(size).values[-1])
        assert (places < whole.sum()).equal(whole)


def test_the_tests_are_plain_patching():
    task, graph, edges = setting(False, True)
    mask = graph.mask(edges[:3])
    tests = probes.check_circuit(*task, mask, graph)
    circuits = {"circuit": mask, "removed": graph.exists & ~mask}
    kl = probes.patch_edges(*task, graph, circuits, metric="kl", normalize=False)
    assert_close((tests.kl.values[::2], tests.kl.baselines["empty"]), (kl.values, kl.baselines["corrupt"]))
    assert_close(tests.faithfulness.values[::2], probes.patch_edges(*task, graph, circuits).values)
    assert tests.agreement.values.tolist() == [1, 0, 0] and tests.agreement.baselines["empty"] == 0
    assert [doubt[:13] for doubt in tests.doubts] == ["It overshoots"]


def test_a_repeated_prompt_is_not_fresh():
    (lm, *prompts), graph, _ = setting(False, False, n=2)
    circuit = probes.rank_edges(lm, *(part.repeat(12, 1) for part in prompts), graph, updates=0).circuit(3)
    assert "found on" in circuit.tests.verdict
    assert probes.check_circuit(lm, *prompts, circuit).verdict.startswith("On 2 prompts, ")


@pytest.mark.parametrize(
    ("prompts", "held_out", "where"), [(23, 0, "the prompts searched"), (24, 2, "held-out prompts")]
)
def test_the_curve_says_which_prompts_it_is_of(prompts, held_out, where):
    """Of the four that are drawn from 24, two repeat a prompt that is searched."""
    task, graph, _ = setting(False, False, prompts)
    ranking = probes.rank_edges(*task, graph, updates=0)
    assert ranking.curve.quantity == f"faithfulness on {where}"
    assert ranking.held_out == held_out and ranking.curve.episodes == (held_out or prompts)


@torch.no_grad()
def test_a_ranking_s_tests_are_of_one_model():
    task, graph, _ = setting(False, False, n=6)
    ranking = probes.rank_edges(*task, graph, updates=0)
    before = ranking.circuit(3).tests.to_dict()
    attention = task[0].blocks[1].attn
    for weight in (attention.W_V, task[0].W_U):
        weight.data *= 2
        with pytest.raises(probes.ProbeError, match="changed since"):
            ranking.circuit(3)
        weight.data /= 2
    assert ranking.circuit(3).tests.to_dict() == before


@pytest.mark.parametrize("method", ["fast", "plain"])
@torch.no_grad()
def test_the_runs_that_are_kept_fit_their_memory_with_their_logits(method):
    config = GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=2000, bos_token_id=0, eos_token_id=0)
    lm = probes.load_model(GPT2LMHeadModel(config))
    clean, corrupt = torch.randint(2000, (2, 12, 10), generator=torch.Generator().manual_seed(0))
    task = Contrast(lm, clean, corrupt, None, "kl", clean, at=torch.ones(10, dtype=torch.bool))
    patcher = EdgePatcher(task, None, method, batch_size=1, memory=10**6)
    profile(patcher, {})
    parts = [part for runs in patcher._kept.values() for part in vars(runs).values()]
    held = [getattr(part, "clean_log_probs", part) for part in parts]
    assert 10**6 / 2 < sum(part.nbytes for part in held if isinstance(part, torch.Tensor)) <= 10**6


def test_a_redundant_path_is_told():
    task, graph, edges = setting(True, False)
    without_one = probes.check_circuit(*task, graph.mask(edges[1:3]), graph)
    assert "there are other paths" in without_one.verdict


def test_a_circuit_that_meets_its_metric_and_not_the_output_brings_a_warning():
    (lm, clean, corrupt, answers), graph, _ = setting(False, False)
    with torch.no_grad():
        # A further path carries the pointer to an output that the logit difference never reads.
        lm.W_U[[24, 56], 1] = torch.tensor([8.0, -8.0])
    task = lm, clean, corrupt, answers
    with pytest.warns(UserWarning, match="Do not take it for the mechanism"):
        circuit = probes.find_circuit(*task, graph, keep=0.7, trials=5, objective="metric", held_out=0)
    assert circuit.tests.faithfulness.values[0] > 0.7 and not circuit.tests.fresh
    assert "another answer" in probes.check_circuit(*task, circuit).verdict
    with warnings.catch_warnings(action="error"):
        circuit = probes.find_circuit(*task, graph, keep=0.7, trials=5)
    assert circuit.tests.fresh and circuit.tests.kl_left < 0.5


def test_mistakes_are_named(unchecked):
    (lm, clean, corrupt, answers), graph, _ = setting(False, False)
    for other, options, cause in (
        (clean, {}, "same as its prompt"),
        (clean, {"metric": "kl", "held_out": 0}, "same as its prompt"),
        (corrupt, {"generator": 3}, "torch.Generator"),
        (corrupt, {"updates": 10**10}, "to 1,000,000"),
        (corrupt, {"held_out": 30}, "hold out fewer"),
        (corrupt, {"objective": "KL"}, "metric, kl, both"),
        (corrupt, {"updates": -1}, "updates=-1"),
    ):
        with pytest.raises(probes.ProbeError, match=cause):
            probes.rank_edges(lm, clean, other, answers, graph, **options)
