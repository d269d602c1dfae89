"""The commands on a tiny language model and a file of pairs."""

import json

import pytest
import torch
from text_models import PAIRS, language_model, original, tokenizer

import probes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    original().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "capitals.csv").write_text("country;capital\n" + "\n".join(map(";".join, PAIRS)))
    (folder / "prompts.csv").write_text("clean,corrupt,right\nPeru is,Norway is,Lima\nCuba is,Peru is,Havana\n")
    return folder


@pytest.fixture
def run(call, folder):
    def run(name, *flags):
        task = "--task", folder / "capitals.csv", "--columns", "input=country", "output=capital"
        status, out, err = call(name, "--model", folder, *task, "--episodes", 3, "--shots", 1, *flags)
        assert status == 0, err
        return out

    return run


def test_patch_gives_what_the_probe_gives_and_saves_it(run, tmp_path):
    assert "Over whole answers, log_prob is" in run(
        "patch", "--counterfactual", "shuffled", "--raw", "--save", "heads.json"
    )
    lm = language_model()
    task = probes.Task.few_shot(lm, PAIRS, shots=1, n=3)
    wanted = probes.patch_activations(lm, task, "z", positions="last token", metric="log_prob")
    torch.testing.assert_close(probes.load("heads.json").values, wanted.values)
    assert (tmp_path / "patch.png").exists()


def test_attention_and_attribution_go_by_role(run):
    roles = json.loads(run("attention", "--json"))["result"]["axes"]["role"]
    assert roles == ["example input", "separator", "example output", "query"]
    result = json.loads(run("attribute", "--by", "position", "--json"))["result"]
    assert result["axes"]["position"][:4] == roles
    assert sum(map(sum, result["values"])) == pytest.approx(result["baselines"]["total"], abs=1e-4)


def test_a_circuit_of_whole_prompts_is_saved_with_its_tests(call, folder):
    flags = "--max-edges", 20, "--updates", 1, "--save", "circuit.json", "--json"
    status, out, _ = call("circuit", "--model", folder, "--task", folder / "prompts.csv", *flags)
    found = json.loads(out)
    assert (status, found["metric"], len(found["edges"])) == (0, "log_prob", 20)
    assert probes.load("circuit.json").tests.verdict == found["tests"]["verdict"]


def test_a_bad_file_is_refused_before_the_model_is_opened(call, folder):
    status, _, err = call("patch", "--model", "./nowhere", "--task", folder / "capitals.csv")
    assert status == 2 and "--columns" in err
    status, _, err = call("patch", "--model", folder, "--task", "a.json", "--save", "a.json")
    assert status == 2 and "not the task's" in err
    assert "--task" in call("patch", "--model", folder)[2]
