import json
from pathlib import Path

import pytest
import torch
from text_models import PAIRS, language_model
from tiny_models import build, prompts
from torch.testing import assert_close

import probes

pytestmark = pytest.mark.filterwarnings("ignore:On .* prompts")

STORED = Path(__file__).with_name("stored")
MIB = Path(__file__).parents[3] / "shared" / "tasks" / "ioi-eap-ig.json"


def again(thing, tmp_path, **options):
    thing.save(tmp_path / "saved.json", **options)
    return probes.load(tmp_path / "saved.json")


@pytest.fixture(scope="module")
def lm():
    return language_model()


@pytest.fixture(scope="module")
def task(lm):
    return probes.Task.few_shot(lm, PAIRS, shots=1, n=4, seed=7, counterfactual="query")


def test_a_result_comes_back_with_its_model_and_seed(lm, task, tmp_path):
    result = probes.patch_paths(lm, task, "L1MLP", keep_episodes=True)
    loaded = again(result, tmp_path)
    assert result.values.isnan().any() and loaded.to_dict() == result.to_dict()
    assert loaded.origin == {"model": "external", "seed": 7}
    (tmp_path / "old.json").write_text(result.to_json())
    assert probes.load(tmp_path / "old.json").to_dict() == result.to_dict()


def test_a_ranking_and_its_circuit_come_back_with_their_tests(lm, task, tmp_path):
    ranking = probes.rank_edges(lm, task, updates=1, stability=True, generator=torch.Generator().manual_seed(3))
    circuit = ranking.circuit(60)
    loaded = again(circuit, tmp_path)
    assert loaded.mask.equal(circuit.mask) and loaded.stable.equal(circuit.stable)
    assert_close(loaded.scores.values, circuit.scores.values, equal_nan=True)
    assert loaded.tests.to_dict() == circuit.tests.to_dict()
    assert loaded.origin == {"model": "external", "seed": 7, "generator_seed": 3}
    assert_close(probes.check_circuit(lm, task, loaded).kl.values[0], circuit.tests.kl.values[0])
    assert again(ranking, tmp_path).circuit(60).stable.equal(circuit.stable)
    with pytest.raises(probes.ProbeError, match=r"Graph\.whole"):
        circuit.save(tmp_path / "mib.json", format="mib")


@pytest.mark.parametrize("name", ["classic", "parallel and rotary"])
def test_mib_s_format_holds_the_model_s_own_graph(name, tmp_path):
    model = build(name)
    graph = probes.Graph.whole(model)
    scores = probes.attribute_edges(model, *prompts(), graph, steps=0)
    edges = [probes.Edge("embed", "L1H2.k", "all"), probes.Edge("L1H2", "logits", "all")]
    circuit = probes.Circuit(graph, graph.mask(edges), scores)
    loaded = again(circuit, tmp_path, format="mib")
    assert loaded.graph.to_dict() == graph.to_dict() and loaded.mask.equal(circuit.mask)
    assert_close(loaded.scores.values, scores.values, equal_nan=True)
    stored = json.loads((tmp_path / "saved.json").read_text())
    assert [name for name, edge in stored["edges"].items() if edge["in_graph"]] == ["input->a1.h2<k>", "a1.h2->logits"]
    assert stored["cfg"] == {"n_layers": 2, "n_heads": 4, "parallel_attn_mlp": name != "classic", "d_model": 32}


@pytest.mark.skipif(not MIB.exists(), reason="../shared/tasks is absent")
def test_mib_s_own_file_is_written_again_as_it_was_and_can_be_read_as_a_figure(tmp_path):
    circuit = probes.load(MIB)
    circuit.save(tmp_path / "ioi.json", format="mib")
    assert json.loads((tmp_path / "ioi.json").read_text()) == json.loads(MIB.read_text())
    title = circuit.plot().axes[0].get_title()
    assert "30 of their" in title and "Left out" in title


def test_files_of_format_1_open():
    result, circuit, ranking, vector = (
        probes.load(STORED / f"{kind}-1.json") for kind in ("result", "circuit", "ranking", "vector")
    )
    assert result.axes == {"layers run": [0, 1, 2]} and result.episodes == 4
    assert circuit.size == 10 and circuit.mask.equal(ranking.strongest(10)) and circuit.tests.kl.episodes == 4
    assert vector.vector.shape == (32,) and vector.origin["seed"] == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2}', "later release"),
        ('{"format": 1, "kind": "circuit"}', "lacks 'graph'"),
        ("[1", "Cannot load"),
        ('{"cfg": {"n_layers": 1e9, "n_heads": 1}, "nodes": {}, "edges": {}}', "fewer nodes"),
    ],
)
def test_another_file_is_refused(tmp_path, content, message):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(probes.ProbeError, match=message):
        probes.load(tmp_path / "other.json")
