import json
import re
import shlex
import subprocess
import sys

import pytest

from mechicl.cli.commands import COMMANDS


def test_the_readme_s_command(command, tmp_path):
    done = command("patch", "--layer", 3, "--episodes", 32)
    assert done.returncode == 0
    assert re.findall(r"^ *3 +(\w+) +-?\d\.\d+ +\[", done.stdout, re.M) == [*(f"H{head}" for head in range(8)), "MLP"]
    chosen, among_others = done.stdout.split("Among the other layers")
    assert "####" not in chosen and re.findall(r"^ *(\d+) .*####", among_others, re.M) == ["0", "1"]
    assert "Nothing in layer 3 carries much" in among_others and "work is done in layers 0 and 1" in among_others
    assert "labels change places" in " ".join(done.stdout.split())
    assert (tmp_path / "patch.png").read_bytes().startswith(b"\x89PNG")


def test_training_then_the_command_that_it_prints(call):
    _, out, err = call("train", "--preset", "smoke", "--steps", 2, "--out", "my run")
    assert "ICL" in err
    _, _, name, *flags = shlex.split(out.splitlines()[-1])
    assert json.loads(call(name.removeprefix("mechicl."), *flags, "--json")[1])["result"]["axes"]["layer"] == [0, 1]


def test_the_package_lists_its_commands(call):
    assert list(json.loads(call("--json")[1])["commands"]) == list(COMMANDS)
    assert re.findall(r"^python -m mechicl (\w+)", call("--help")[1], re.M) == list(COMMANDS)
    status, _, err = call("pacth")
    assert status == 2 and "python -m mechicl patch" in err


def test_help_needs_no_torch():
    code = """
import contextlib, runpy, sys
for module, *words in [*([f"mechicl.{name}"] for name in sys.argv[1:]), ["mechicl", "patch"], ["mechicl"]]:
    sys.argv = [module, *words, "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module(module, run_name="__main__")
assert not {"torch", "numpy", "pandas", "matplotlib"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", code, *COMMANDS], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("usage: python -m mechicl") == len(COMMANDS) + 2


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("evaluate", "labels 0 and 1"),
        ("patch --site resid_pre --counterfactual swap-query", "16 query"),
        ("patch --site k --direction noise --metric kl --counterfactual swap-images --out a/b.svg", "lost"),
        ("patch --by-position --raw --counterfactual change-rank --to-ranks 1 10", "position"),
        ("attention --ablate", "mean-ablated"),
        ("attribute", "output bias"),
        ("attribute --by neuron", "MLP biases"),
        ("attribute --by position", "position"),
        ("attribute --by lens", "layers run"),
        ("attribute --by token --ig-steps 8", "convergence error"),
        pytest.param("explain", "too few episodes", marks=pytest.mark.slow),
        pytest.param("repair --retrained omniglot-zipf-2l", "retrain", marks=pytest.mark.slow),
        pytest.param("circuit --out circuit.pdf --max-edges 10", "a random circuit", marks=pytest.mark.slow),
    ],
)
def test_a_command_prints_text(call, line, shown):
    argv = [*line.split(), "--checkpoint", "omniglot-zipf-2l", "--episodes", 16]
    status, text, _ = call(*argv)
    assert status == 0 and shown in text


@pytest.mark.parametrize("name", ["evaluate", "patch", "attention", "attribute", "explain"])
def test_a_command_prints_only_json(call, tmp_path, smoke_run, name):
    content = json.loads(call(name, "--checkpoint", smoke_run, "--episodes", 8, "--json")[1])
    assert (content["format"], content["episodes"], content["seed"]) == (1, 8, 0) and any(content["tables"].values())
    assert name == "evaluate" or (tmp_path / content["figure"]).stat().st_size > 1000


@pytest.mark.slow
def test_pixel_attribution(call, smoke_run):
    status, text, _ = call(
        "attribute", "--by", "pixel", "--checkpoint", smoke_run, "--data", "glyphs", "--ig-steps", 2, "--episodes", 2
    )
    assert status == 0 and "convergence error" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("patch --layer 12", "--layer 12 is out of range: omniglot-zipf has layers 0 to 11."),
        ("patch --layer -1", "layers 0 to 11"),
        ("patch --layer x", "invalid int"),
        ("patch --checkpoint nope", "omniglot-uniform, omniglot-zipf, omniglot-zipf-2l"),
        ("patch --episodes 0", "use 2 to"),
        ("patch --seed -1", "use 0 to"),
        ("patch --site zz", "resid_pre"),
        ("patch --out x.bmp", ".png, .svg or .pdf"),
        ("patch --label-ranks 1 99999", "from 1 to 12800"),
        ("patch --to-ranks 1 9", "Only change-rank"),
        ("evaluate --step 5", "keeps none"),
        ("evaluate --device cuda:99", "use one of auto, cpu"),
        ("attribute --by pixel", "add --data omniglot"),
        ("report --out report.txt", "ends in .html"),
        ("train --preset huge", "smoke"),
        ("train --p-bursty 2", "use 0 to 1"),
        ("train --data nowhere", "give glyphs, omniglot"),
        ("train --classes 100 --glyphs 30 --heldout-characters 23", "at most 56"),
        ("train --device tpu", "use one of auto, cpu"),
        ("train --resume nowhere", "not a run folder"),
        ("train --match-parameters", "add --architecture lstm"),
        ("train --supports 1 --classes 100", "lower --alpha"),
        ("train --classes 1000000000 --supports 2", "use 2 to 1000000"),
        ("train --classes 1000000 --labels-per-class 100", "The limit is 10,000,000 labels"),
        ("train --glyphs 100000 --classes 100000 --image-size 224", "pixels in memory"),
        ("train --steps 1000000000 --snapshots 1000000000", "use 0 to 100000"),
        ("train --d-model 30 --heads 4", "does not divide --d-model 30: use one of 1, 2, 3, 5,"),
        ("train --pairs 4 --supports 3", "use 0 to 2"),
        ("train --preset smoke --pairs 14 --exemplars 7", "needs 8 images of each class"),
        ("train --layers 1 --clamp match", "needs layer 1"),
        ("train --clamp copy:L1H8", "needs head 8"),
        ("train --clamp previous", "the nearest is previous-token"),
        ("train --clamp match:L0H0,previous-token", "one head to two patterns"),
        ("train --clamp copy,copy:L0H0", "two copy clamps"),
        ("train --architecture lstm --clamp copy", "an lstm lacks"),
        ("train --architecture rnn --freeze L0H1", "needs a Transformer"),
        ("train --freeze W_U, L4", "needs layer 4"),
        ("train --freeze heads", "names no part"),
        ("train --freeze L0H0.b_O", "names no weight"),
        ("train --joint --freeze encoder", "--no-joint"),
        ("train --mlp-width 0 --weight-decay 1 --decay-on MLP", "--mlp-width 0 leaves none"),
        ("train --weight-decay 1 --decay-on L0 --freeze L0 --freeze L1", "is frozen"),
        ("train --weight-decay 1000", "lower --weight-decay"),
        ("train --init-from nowhere", "There is no checkpoint"),
        ("train --init-from omniglot-zipf-2l --layers 3", "has --layers 2"),
        ("train --init-from omniglot-zipf-2l --encoder omniglot-zipf", "its own encoder"),
        ("sweep clamps --layers 1", "needs layer 1"),
        ("sweep zipf --seeds 10000 --grid layers=1,2,3 --dry-run", "180,000 runs of zipf, and the limit is 10,000"),
        ("sweep", "Name a study"),
        ("sweep zipff", "the nearest is 'zipf'"),
        ("sweep --grid alfa=0,1", "the nearest is 'alpha'"),
        ("sweep --grid alpha", "has no values"),
        ("sweep --grid layers=2,x", "give a whole number"),
        ("sweep zipf --grid p-bursty=0,2", "use 0 to 1"),
        ("sweep --grid alpha=0 --grid alpha=1", "given twice"),
        ("sweep zipf --config omniglot-zipf", "would undo a preset or a study"),
        ("sweep zipf --seeds 0", "use 1 to"),
        ("sweep zipf --slurm mem=1G", "add --executor slurm"),
        ("sweep zipf --data nowhere", "does not exist"),
        ("sweep zipf --device tpu", "use one of auto, cpu"),
        ("sweep zipf --plot-only", "has no runs of zipf"),
        ("predict nowhere.toml", "Cannot read nowhere.toml"),
        ("train --resume x --layers 3", "leave out --layers"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(call, tmp_path, line, message):
    status, out, err = call(*line.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert not list(tmp_path.iterdir())


def test_a_run_folder_is_never_overwritten(call, smoke_run):
    before = {file: file.read_bytes() for file in smoke_run.rglob("*.*")}
    status, _, err = call("train", "--preset", "smoke", "--seed", 1, "--out", smoke_run)
    assert status == 2 and "never overwritten" in err
    assert {file: file.read_bytes() for file in smoke_run.rglob("*.*")} == before
