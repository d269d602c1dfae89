import pytest
import torch
from torch.testing import assert_close
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch, faithfulness

import probes
from benchmarks.peer import as_edge
from mechicl.task.patterns import position_groups


@pytest.fixture
def short(unrelated):
    clean, corrupt, answers = unrelated
    return clean[:2, :4], corrupt[:2, :4], answers[:1].expand(2, 2)


def difference(answers):
    return lambda logits: logits[0, -1, answers[0, 0]] - logits[0, -1, answers[0, 1]]


def peer_scores(model, clean, corrupt, answers):
    config = EdgeAttributionConfig(granularity="edge")
    return attribution_patch(model, clean, corrupt, difference(answers), config).edge_scores


def test_edge_scores_are_transformer_lens_s(model, short):
    frame = probes.attribute_edges(model, *short, steps=0).to_frame()
    ours = {(row.source, row.destination, row.position): row.value for row in frame.itertuples()}
    theirs = {as_edge(*nodes): score for nodes, score in peer_scores(model, *short).items()}
    assert ours.keys() <= theirs.keys()
    # The graph leaves out only edges that cannot matter, so theirs must be zero there.
    assert_close(
        torch.tensor([ours.get(edge, 0.0) for edge in theirs]), torch.tensor([*theirs.values()]), atol=2e-5, rtol=1e-4
    )


def test_faithfulness_is_transformer_lens_s(model, short):
    clean, corrupt, answers = (part[:1] for part in short)
    graph = probes.Graph.of(model, 4)
    scores = peer_scores(model, clean, corrupt, answers)
    kept = sorted(scores, key=lambda nodes: -abs(scores[nodes]))[:300]
    expected = faithfulness(model, clean, corrupt, difference(answers), kept).recovered
    circuits = {"some": graph.mask([as_edge(*nodes) for nodes in kept]), "all": graph.exists, "none": graph.mask([])}
    result = probes.patch_edges(model, clean, corrupt, answers, graph, circuits)
    assert 0.01 < abs(expected - 1) < 0.99
    assert_close(result.values, torch.tensor([expected, 1, 0]), atol=1e-4, rtol=0)


def test_integrated_scores_out_of_the_embedding_sum_to_the_whole_change(model, unrelated):
    result = probes.attribute_edges(model, *unrelated, steps=48)
    change = result.baselines["clean"] - result.baselines["corrupt"]
    assert_close(result.select(source="embed").values.nansum(), change, atol=5e-3, rtol=0)


def test_a_group_s_score_is_the_sum_of_its_positions(model, unrelated):
    groups = position_groups()
    fine = probes.attribute_edges(model, *unrelated, steps=2)
    coarse = probes.attribute_edges(model, *unrelated, probes.Graph.of(model, 17, groups), steps=2, batch_size=2)
    expected = torch.stack([fine.values[..., mask].nansum(-1) for mask in groups.values()], dim=-1)
    assert_close(coarse.values.nan_to_num(0), expected, atol=1e-5, rtol=1e-4)


def test_bad_graphs_are_refused(model, unrelated, unchecked):
    graph = probes.Graph.of(model, 17)
    with pytest.raises(probes.ProbeError, match="exactly one"):
        probes.Graph.of(model, 17, {"odd": position_groups()["label"]})
    with pytest.raises(probes.ProbeError, match="fewer groups"):
        probes.Graph.of(model, 10**10)
    with pytest.raises(probes.ProbeError, match="no edge"):
        graph.mask([probes.Edge("L2H0", "L1H0.q", 3)])
    with pytest.raises(probes.ProbeError, match="another model or length"):
        probes.attribute_edges(model, *unrelated, probes.Graph.of(model, 5))
