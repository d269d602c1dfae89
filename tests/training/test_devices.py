"""The accelerator's path. The meta device has no data, so any wait on a value raises, as does a stray CPU tensor."""

import os
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mechicl
import probes
from mechicl.analysis.heads import head_scores
from mechicl.config import PRESETS
from mechicl.episodes.patterns import position_groups
from mechicl.runs.storage import read_tensors
from mechicl.training.options import Options
from mechicl.training.prepare import Ingredients
from mechicl.training.run import resume, start
from mechicl.training.trainer import Trainer

SMOKE, CPU = PRESETS["smoke"], torch.device("cpu")
RECIPES = {"frozen": {}, "joint": {"joint": True, "noise": 0.1, "labels_per_class": 2}}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


class OneDevice(TorchDispatchMode):
    """Some meta kernels accept a CPU operand that CUDA's would refuse."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2, f"{func} mixes devices"
        return func(*args, **kwargs or {})


def trainer(recipe, device, compile=False, **settings):
    config = SMOKE.override(RECIPES[recipe] | settings)
    return Trainer(config, Ingredients(config).prepare(CPU), torch.device(device), compile)


def every_probe(model, pairs):
    clean, _, answers = pairs.arguments
    graph = probes.Graph.of(model, 17, position_groups())
    return [
        *(probes.patch_activations(model, *pairs.arguments, site) for site in ("resid_pre", "z", "pattern", "mlp_out")),
        probes.patch_activations(model, *pairs.arguments, "k", method="plain", metric="kl", normalize=True, layers=1),
        probes.patch_paths(model, *pairs.arguments, "L2H1", "k"),
        probes.ablate(model, clean, answers, ["L0H1", "L1MLP", "L2N5"]),
        probes.ablation_curve(model, clean, answers, ["L0H1", "L1H1"], mode="resample", random_groups=1),
        *(probes.attribute_logits(model, clean, answers, by) for by in ("head", "neuron", "position")),
        probes.logit_lens(model, clean, answers),
        probes.attribute_edges(model, *pairs.arguments, graph, steps=1),
        probes.patch_edges(model, *pairs.arguments, graph, {"all": graph.exists}, normalize=False),
        probes.composition_scores(model, "k"),
        probes.copying_scores(model),
        head_scores(model, pairs.clean, "induction"),
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_stays_on_its_device_and_never_waits(recipe, monkeypatch):
    training = trainer(recipe, "meta")
    # Fused Adam has no meta kernel, so a stand-in collects what it would have been given.
    given = []
    monkeypatch.setattr(torch, "_fused_adam_", lambda *args, **kwargs: given.extend(tree_leaves((args, kwargs))))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None)
    with OneDevice():
        training.advance()
        training.advance()
    assert {x.device.type for x in given if isinstance(x, torch.Tensor)} == {"meta"}


def test_the_probes_stay_on_the_model_s_device_and_never_wait(model):
    model.to("meta")
    with OneDevice():
        results = every_probe(model, mechicl.sample_pairs(model, "swap-images", 4))
    assert all(result.values.is_meta for result in results)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_step_compiles_as_one_graph_with_the_eager_gradients(recipe, unchecked):
    training, gradients = trainer(recipe, "cpu"), []
    network, batch = training.network, training.sampler.mixture(4, torch.Generator(), 0.9)
    images = network.fetch(batch.tokens, torch.Generator())
    for loss in (network.loss, torch.compile(network.loss, fullgraph=True, backend="aot_eager")):
        gradients.append(
            torch.autograd.grad(loss(images, batch.labels), [p for p in network.parameters() if p.requires_grad])
        )
    assert_close(*gradients, atol=2e-3, rtol=1e-2)


def test_a_missing_compiler_changes_nothing(command, tmp_path):
    bare = os.environ | {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    flags = ["--preset", "smoke", "--layers", "1", "--device", "cpu"]
    asked = command("train", *flags, "--compile", "--out", "asked", env=bare)
    assert asked.returncode == 0 and "training goes on without" in asked.stderr
    command("train", *flags, "--out", "plain")
    assert_close(*(read_tensors(tmp_path / run / "model.safetensors")[0] for run in ("asked", "plain")), atol=0, rtol=0)


@needs_cuda
@pytest.mark.parametrize("recipe", RECIPES)
def test_on_cuda_a_replayed_graph_follows_eager_steps_and_neither_waits(recipe):
    losses = []
    for compile in (False, True):
        training = trainer(recipe, "cuda", compile, precision="fp32")
        for _ in range(5):
            training.advance()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(25):
                training.advance()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        losses.append(training.record(0)["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@needs_cuda
def test_on_cuda_the_probes_give_the_cpu_s_values(model):
    pairs = mechicl.sample_pairs(model, "swap-images", 4)
    expected = [result.values for result in every_probe(model, pairs)]
    found = [result.values for result in every_probe(model.cuda(), pairs)]
    assert all(values.is_cuda for values in found)
    assert_close(found, expected, atol=2e-3, rtol=2e-3, check_device=False, equal_nan=True)


@needs_cuda
def test_on_cuda_a_run_moves_between_devices(tmp_path):
    run = start(SMOKE, tmp_path / "run", Options(device="cuda")).path
    on_cpu, on_cuda = mechicl.load(resume(run, Options(device="cpu")).path), mechicl.load(run, device="cuda")
    tokens = mechicl.sample_episodes(on_cuda, "icl", 8).tokens
    assert_close(on_cuda(tokens).cpu(), on_cpu(tokens), atol=1e-3, rtol=0)
