from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import mechicl
import probes
from mechicl.task.patterns import position_groups
from probes.circuits.edge_patching import EdgePatcher
from probes.core.contrast import Contrast


@pytest.fixture(scope="module")
def task():
    model = mechicl.load("omniglot-zipf-2l")
    pairs = mechicl.sample_pairs(model, "swap-images", 24, label_ranks=(800, 1200))
    return model, *pairs.arguments, probes.Graph.of(model, 17, position_groups())


@pytest.fixture(scope="module")
def circuit(task):
    return probes.find_circuit(*task, keep=0.7, trials=12)


def test_no_shorter_prefix_of_the_ranking_passes(task, circuit):
    unlearned = probes.find_circuit(*task, keep=0.7, trials=0)
    prefixes = {str(size): circuit.strongest(size) for size in range(1, 70)}
    passing = probes.patch_edges(*task, prefixes | {"found": circuit.mask}).low >= 0.7
    assert passing[-1] and circuit.size <= unlearned.size <= passing.nonzero()[0] + 1 < 70
    assert circuit.graph.connected(circuit.mask).equal(circuit.mask)


def test_a_circuit_of_a_given_size_beats_the_ranking(task):
    circuit = probes.find_circuit(*task, max_edges=20, trials=20)
    learned, ranked = probes.patch_edges(*task, {"learned": circuit.mask, "ranked": circuit.strongest(20)}).values
    assert 18 <= circuit.size <= 20 and learned > ranked + 0.05


def test_a_metric_that_falls_toward_the_clean_run_serves_too(task):
    circuit = probes.find_circuit(*task, keep=0.7, trials=4, metric="kl")
    assert circuit.size < 100 and probes.patch_edges(*task, {"found": circuit.mask}, metric="kl").low >= 0.7


def test_a_search_that_cannot_succeed_is_refused(task, unchecked):
    model, clean, _, answers, _ = task
    with pytest.raises(probes.NoGap):
        probes.find_circuit(model, clean, clean, answers, max_edges=5)
    with pytest.raises(probes.ProbeError, match="max_edges=0"):
        probes.find_circuit(*task, max_edges=0)


@pytest.mark.parametrize("method", ["fast", "plain"])
def test_the_gates_gradient_is_a_finite_difference(model, unrelated, method):
    clean, corrupt, answers = unrelated
    task = Contrast(model.double(), clean[:, :4], corrupt[:, :4], None, "logit_diff", answers)
    patcher = EdgePatcher(task, None, method, None)
    exists, wires = patcher.graph.exists, patcher.runs(0)
    gates, step = torch.rand(2, *exists.shape, generator=torch.Generator().manual_seed(0), dtype=torch.double)

    def value(weights):
        return wires.measure(patcher.rerunner(exists, weights)(0, wires)).sum()

    [gradient] = torch.autograd.grad(value(gates.requires_grad_()), gates)
    with torch.no_grad():
        assert_close(
            (gradient * step).sum(),
            (value(gates + 1e-4 * step) - value(gates - 1e-4 * step)) / 2e-4,
            atol=1e-4,
            rtol=1e-3,
        )


def boxes(figure):
    return {text.get_text(): text for text in figure.axes[0].texts}


def test_a_diagram_has_a_box_for_each_part_and_none_overlap(circuit, tmp_path):
    found = boxes(circuit.plot(tmp_path / "circuit.svg"))
    assert {edge.source for edge in circuit.graph.edges(circuit.mask)} - {"embed"} | {"logits"} <= found.keys()
    extents = [text.get_window_extent() for text in found.values()]
    assert not any(one.overlaps(other) for at, one in enumerate(extents) for other in extents[:at])
    assert found["logits"].get_position()[1] > found["L1H6"].get_position()[1] > found["L0H1"].get_position()[1]
    assert (tmp_path / "circuit.svg").stat().st_size


def test_heads_of_one_role_are_merged_on_request(circuit, tmp_path):
    roles = {'$\\x$ "<match>': [f"L1H{head}" for head in range(8)]}
    assert "L1H6" in boxes(circuit.plot(roles=roles))
    [merged] = [label for label in boxes(circuit.plot(tmp_path / "a.png", roles=roles, merge=True)) if "L1H6" in label]
    assert "<match>" in merged
    assert boxes(replace(circuit, mask=circuit.graph.mask([])).plot(tmp_path / "b.png")).keys() == {"logits"}
    with pytest.raises(probes.ProbeError, match="no head or MLP"):
        circuit.plot(roles={"L1H6": "induction"})


def test_a_diagram_cut_to_its_strongest_arrows_has_no_dead_end(circuit):
    for most in (1, 4, 9):
        arrows = circuit._diagram(None, False, most)._arrows
        assert 0 < len(arrows) <= most
        assert {arrow.head.name for arrow in arrows} - {arrow.tail.name for arrow in arrows} == {"logits"}


def test_the_order_of_the_episodes_does_not_hide_a_passing_prefix():
    model = mechicl.load("omniglot-zipf-2l")
    blocks = (
        mechicl.sample_pairs(model, "swap-labels", 32, label_ranks=(800, 1200)),
        mechicl.sample_pairs(model, "swap-class", 96),
    )
    arguments = [torch.cat(parts) for parts in zip(*(block.arguments for block in blocks), strict=True)]
    graph = probes.Graph.of(model, 17, position_groups())
    circuit = probes.find_circuit(model, *arguments, graph, keep=0.6, trials=0)
    shorter = {str(size): circuit.strongest(size) for size in range(1, circuit.size)}
    assert (probes.patch_edges(model, *arguments, graph, shorter).low < 0.6).all()
    with pytest.raises(probes.ProbeError, match="has a slope"):
        probes.find_circuit(
            model, *arguments, graph, max_edges=5, metric=lambda x, a: x.gather(1, a).diff()[:, 0].round()
        )
