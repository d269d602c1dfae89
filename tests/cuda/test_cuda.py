"""The path that a GPU really takes. This file imports nothing that a bare GPU host lacks.

MECHICL_TEST_DEVICE names another device. With ``cpu`` it rehearses the tests that capture no CUDA graph.
"""

import os
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mechicl
from mechicl.config import PRESETS
from mechicl.devices import configure, has_bf16
from mechicl.runs.folder import RunFolder
from mechicl.training.inputs import RunInputs
from mechicl.training.options import Options
from mechicl.training.run import Paused, resume, start
from mechicl.training.trainer import Trainer

NAME = os.environ.get("MECHICL_TEST_DEVICE", "cuda")
DEVICE = torch.device(NAME)
CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not torch.cuda.is_available(), reason="there is no CUDA GPU")
needs_graphs = pytest.mark.skipif(DEVICE.type != "cuda", reason="only CUDA has graphs")
needs_lens = pytest.mark.skipif(not find_spec("transformer_lens"), reason="the probes need transformer-lens")

SMALL = {"data": "glyphs", "classes": 16, "layers": 2, "batch_size": 8, "warmup_steps": 10, "eval_episodes": 8}
SMALL["steps"] = 200
RECIPES = {
    "frozen": PRESETS["smoke"].override(SMALL),
    "paper": PRESETS["paper"].override(SMALL | {"snapshots": 0}),
    "lstm": PRESETS["smoke"].override(SMALL | {"architecture": "lstm"}),
}


def trainer(recipe, device, precision, compile=False):
    if precision == "bf16" and not has_bf16(device):
        pytest.skip("the device has no bfloat16")
    configure(device)
    config = RECIPES[recipe].override({"precision": precision})
    return Trainer(config, RunInputs(config).prepare(CPU), device, compile)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 0.15)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_on_cuda_the_logits_and_gradients_are_the_cpu_s(recipe, precision, tolerance):
    trainers = trainer(recipe, DEVICE, precision), trainer(recipe, CPU, "fp32")
    batch = trainers[1].draw(0)[:4]
    found = []
    images = trainers[1].network.fetch(batch.tokens, torch.Generator())
    for each in trainers:
        labels = batch.labels.to(each.device)
        logits = each.network(images.to(each.device), labels)
        F.cross_entropy(logits, labels[:, -1]).backward()
        gradients = [p.grad.flatten() for p in each.network.parameters() if p.requires_grad]
        found.append((logits.detach().cpu(), torch.cat(gradients).cpu()))
    for ours, reference in zip(*found, strict=True):
        assert (ours - reference).norm() / reference.norm() < tolerance


@needs_graphs
@pytest.mark.parametrize(
    ("recipe", "precision"), [("frozen", "fp32"), ("paper", "fp32"), ("paper", "bf16"), ("lstm", "auto")]
)
def test_on_cuda_a_replayed_graph_follows_eager_steps_and_neither_waits(recipe, precision):
    losses = []
    for compile in (False, True):
        training = trainer(recipe, DEVICE, precision, compile)
        for _ in range(5):
            training.advance()
        first = training.record()["loss"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            # Far enough to draw new episodes.
            for _ in range(100):
                training.advance()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        losses.append((first, training.record()["loss"]))
    # PyTorch does not compile recurrent cells, so they are captured as they are.
    assert training.update.captured and (training.update.compiled or recipe == "lstm")
    assert losses[1] == pytest.approx(losses[0], rel=0.05) and losses[1][1] < losses[1][0] - 0.1


@pytest.mark.parametrize("last", [NAME, "cpu"], ids=["stays", "moves"])
def test_on_cuda_a_run_resumes_part_way(tmp_path, last):
    config = RECIPES["paper"].override({"steps": 8, "eval_every": 4})
    compile = DEVICE.type == "cuda"
    alone = start(config, tmp_path / "alone", Options(NAME, compile=compile))
    with pytest.raises(Paused, match="at step 1"):
        start(config, tmp_path / "cut", Options(NAME, compile=compile, max_minutes=1e-9))
    resume(tmp_path / "cut", Options(last, compile=compile and last == NAME))
    cut, whole = ([row["loss"] for row in run.read_metrics()] for run in (RunFolder(tmp_path / "cut"), alone))
    # Another device draws other episodes.
    assert cut == pytest.approx(whole, rel=0.02 if last == NAME else 0.3)


@needs_lens
@pytest.mark.parametrize(("products", "tolerance"), [("highest", 2e-3), ("high", 5e-2)])
def test_on_cuda_the_probes_give_the_cpu_s_values(model, products, tolerance):
    from every_probe import every_probe

    pairs = mechicl.sample_pairs(model, "swap-images", 4)
    expected = [result.values for result in every_probe(model, pairs)]
    torch.set_float32_matmul_precision(products)
    try:
        found = [result.values for result in every_probe(model.to(DEVICE), pairs)]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {values.device.type for values in found} == {DEVICE.type}
    assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False, equal_nan=True)


@needs_lens
def test_on_cuda_a_loaded_model_gives_the_cpu_s_logits(smoke_run):
    there = mechicl.load(smoke_run, device=NAME)
    tokens = mechicl.sample_episodes(there, "icl", 8).tokens
    assert_close(there(tokens).cpu(), mechicl.load(smoke_run)(tokens), atol=1e-3, rtol=0)
