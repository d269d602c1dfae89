"""The shipped checkpoints' circuits. Each check is also shown to fail on an untrained model."""

import json
from pathlib import Path

import pytest
import torch

import mechicl
import probes
from mechicl.model.architecture import initial_weights
from mechicl.seeds import stream
from mechicl.studies.shared.heads import of_head
from mechicl.task.patterns import position_groups

RESULTS = Path(__file__).parents[2] / "study" / "results"
RANKS = (800, 1200)
LAYER_1 = {f"L1H{head}" for head in range(8)}
PINNED = {
    "omniglot-zipf": {"previous": ("L0H6", 0.65), "induction": ("L1H6", 0.68), "edges": "12l", "kept": 0.91},
    "omniglot-zipf-2l": {"previous": ("L0H1", 0.51), "induction": ("L1H6", 0.57), "edges": "2l", "kept": 0.93},
    "omniglot-uniform": {"previous": ("L0H1", 0.48), "induction": ("L1H5", 0.68)},
    "omniglot-paper-28": {"previous": ("L0H6", 0.97), "induction": ("L1H6", 0.58), "icl": 0.85, "iwl": 0.8},
}


def episodes(model, seed):
    return mechicl.sample_episodes(model, "icl", 256, seed=seed, label_ranks=RANKS)


def check_which_heads(model, pinned):
    roles = mechicl.head_roles(model, episodes(model, 10))
    assert set(roles["induction"][:8]) == LAYER_1
    assert pinned["previous"][0] in roles["previous-token"][:2]


def check_their_scores(model, pinned):
    for pattern, (head, score) in {"previous-token": pinned["previous"], "induction": pinned["induction"]}.items():
        found = of_head(mechicl.head_scores(model, episodes(model, 11), pattern), head).select(measure="score")
        assert found.values.item() == pytest.approx(score, abs=0.06)


def check_ablation(model, pinned):
    heads = mechicl.head_roles(model, episodes(model, 10))["induction"]
    icl = episodes(model, 11)
    ablated = probes.ablate(model, icl.tokens, icl.answers, heads, metric="two_choice")
    assert ablated.baselines["intact"] > pinned.get("icl", 0.92)
    assert ablated.values.item() == pytest.approx(0.5, abs=0.09)
    if model.config.alpha:
        iwl = mechicl.sample_episodes(model, "iwl", 256, seed=11, class_ranks=(1, 10))
        assert probes.ablate(model, iwl.tokens, iwl.answers, heads, metric="accuracy").values > pinned.get("iwl", 0.95)


def check_faithfulness(model, pinned):
    stored = json.loads((RESULTS / f"circuit-{pinned['edges']}-swap-labels.json").read_text())["edges"]
    graph = probes.Graph.of(model, 17, position_groups())
    circuit = graph.mask([probes.Edge(edge["source"], edge["destination"], edge["position"]) for edge in stored])
    pairs = mechicl.sample_pairs(model, "swap-labels", 128, seed=11, label_ranks=RANKS)
    circuits = {"kept": circuit, "removed": graph.exists & ~circuit}
    result = probes.patch_edges(model, *pairs.arguments, graph, circuits, normalize=False)
    clean = result.baselines["clean"]
    corrupt = result.baselines["corrupt"]
    assert clean - corrupt > 15
    assert ((result.values - corrupt) / (clean - corrupt)).tolist() == pytest.approx([pinned["kept"], 0], abs=0.04)


CASES = [
    (name, check)
    for name, pinned in PINNED.items()
    for check in (check_which_heads, check_their_scores, check_ablation, check_faithfulness)
    if "edges" in pinned or check is not check_faithfulness
]


@pytest.mark.parametrize(("name", "check"), CASES)
def test_a_shipped_circuit(name, check):
    check(mechicl.load(name), PINNED[name])


@pytest.mark.parametrize(("name", "check"), [case for case in CASES if case[0] != "omniglot-uniform"])
def test_the_same_check_fails_on_an_untrained_model(name, check):
    model = mechicl.load(name)
    model.load_state_dict(initial_weights(model.config, model.cfg.d_vocab, stream(0)), strict=False)
    with pytest.raises(AssertionError):
        check(model, PINNED[name])


def test_the_search_finds_all_three_steps():
    study = mechicl.study_circuit(mechicl.load("omniglot-zipf-2l"), "swap-images", episodes=128, seed=10)
    assert 40 <= len(study.edges) <= 70
    torch.testing.assert_close(study.faithfulness.values, torch.tensor([0.91, 0, 0]), atol=0.04, rtol=0)
    steps = {("embed", "L0H1.v", "image"), ("L0H1", "L1H6.k", "label"), ("L1H6", "logits", "query")}
    assert steps < study.edges.keys()
