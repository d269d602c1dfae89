"""The ranking of edges and a circuit's tests, on planted circuits."""

import pickle
import warnings

import pytest
import torch
from torch.testing import assert_close

import probes
from benchmarks.planted import pointer_circuit, pointer_prompts
from probes.circuits.nested_masks import connected_first


def setting(redundant, negative, n=30):
    planted = pointer_circuit(redundant, negative, seed=7)
    graph = probes.Graph.of(planted.model, 4, {"all": torch.ones(4, dtype=torch.bool)})
    return (planted.model, *pointer_prompts(n, 0)), graph, [probes.Edge(*edge, "all") for edge in planted.edges]


def test_the_ranking_begins_with_the_planted_edges_and_they_are_stable():
    task, graph, edges = setting(False, True)
    ranking = probes.rank_edges(*task, graph, updates=25, stability=True)
    circuit, larger = ranking.circuit(5), ranking.circuit(40)
    assert circuit.mask.equal(graph.mask(edges)) and circuit.stable.equal(circuit.mask)
    assert circuit.overlap == {"seeds": 1, "halves": 1} and larger.overlap["halves"] < 1
    assert circuit.tests.verdict.count("that the search did not see") and not circuit.tests.doubts
    assert (circuit.mask <= larger.mask).all() and larger.size == 40 and ranking.strongest(10**30).equal(graph.exists)
    assert_close(ranking.curve.values[:, [0, -1]], torch.tensor([[0.0, 1.0]] * 2), atol=1e-3, rtol=0)
    assert pickle.loads(pickle.dumps(ranking)).circuit(5).mask.equal(circuit.mask)
    assert {arrow.get_alpha() for arrow in larger.plot().axes[0].patches} >= {1, 0.25}


def test_learning_improves_on_its_start_and_padding_changes_nothing():
    (lm, clean, corrupt, answers), graph, _ = setting(True, True)
    start, learned = (probes.rank_edges(lm, clean, corrupt, answers, graph, updates=n, held_out=0) for n in (0, 60))
    left = [sum(each.circuit(size).tests.kl_left for size in (5, 7, 10)) for each in (start, learned)]
    assert left[1] < left[0]
    padded = [torch.nn.functional.pad(tokens, (2, 0)) for tokens in (clean, corrupt, torch.ones_like(clean))]
    again = probes.rank_edges(lm, *padded[:2], answers, graph, updates=60, held_out=0, attention_mask=padded[2])
    assert again.strongest(10).equal(learned.strongest(10))


def test_an_edge_waits_for_its_path():
    _, graph, _ = setting(False, False)
    priority = torch.rand(graph.exists.shape, generator=torch.Generator().manual_seed(0))
    places = connected_first(graph, priority)
    for size in (10, 25, 60):
        whole = graph.connected(priority >= priority[graph.exists].topk(size).values[-1])
        assert (places < whole.sum()).equal(whole)


def test_the_tests_are_plain_patching():
    task, graph, edges = setting(False, True)
    mask = graph.mask(edges[:3])
    tests, circuits = probes.check_circuit(*task, mask, graph), {"circuit": mask, "removed": graph.exists & ~mask}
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
        circuit = probes.find_circuit(*task, graph, keep=0.7, trials=5)
    assert circuit.tests.faithfulness.values[0] > 0.7 and not circuit.tests.fresh
    assert "another answer" in probes.check_circuit(*task, circuit).verdict
    lm.tokenizer = type("Tokenizer", (), {"pad_token_id": None})()
    with warnings.catch_warnings(action="error"):
        circuit = probes.find_circuit(*task, graph, keep=0.7, trials=5)
    assert circuit.tests.fresh and circuit.tests.kl_left < 0.5


def test_mistakes_are_named(unchecked):
    (lm, clean, corrupt, answers), graph, _ = setting(False, False)
    for other, options, cause in (
        (clean, {}, "Every edge scores 0"),
        (corrupt, {"held_out": 30}, "hold out fewer"),
        (corrupt, {"objective": "KL"}, "metric, kl, both"),
        (corrupt, {"updates": -1}, "updates=-1"),
    ):
        with pytest.raises(probes.ProbeError, match=cause):
            probes.rank_edges(lm, clean, other, answers, graph, **options)
