"""The accelerator's path. The meta device has no data, so any wait on a value raises, as does a stray CPU tensor."""

import inspect
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from every_probe import every_probe
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mechicl
import probes
from mechicl.config import PRESETS
from mechicl.model.encoder import Encoder
from mechicl.model.fast_encoder import encode
from mechicl.model.recurrent import Recurrent
from mechicl.seeds import stream
from mechicl.training.fast.kernels.library import compile_kernels
from mechicl.training.inputs import RunInputs
from mechicl.training.trainer import Trainer, learning_rate, wants_bf16
from probes.core.running import run

SMOKE = PRESETS["smoke"]
CPU = torch.device("cpu")
RECIPES = {"frozen": {}, "joint": {"joint": True, "noise": 0.1, "labels_per_class": 2}}
RECIPES["paper"] = {"joint": True, "norm_episodes": 2, "init": "paper", "encoder_steps": 0, "layers": 1}


class OneDevice(TorchDispatchMode):
    """Some meta kernels accept a CPU operand that CUDA's would refuse."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2, f"{func} mixes devices"
        return func(*args, **kwargs or {})


def trainer(recipe, device, compile=False, **settings):
    config = SMOKE.override(RECIPES[recipe] | settings)
    return Trainer(config, RunInputs(config).prepare(CPU), torch.device(device), compile)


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


@pytest.mark.slow
def test_the_probes_stay_on_the_model_s_device_and_never_wait(model):
    model.to("meta")
    with OneDevice():
        results = every_probe(model, mechicl.sample_pairs(model, "swap-images", 4))
    assert all(result.values.is_meta for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["frozen", "paper"])
def test_the_step_compiles_as_one_graph_with_the_eager_gradients(recipe, unchecked):
    training = trainer(recipe, "cpu")
    gradients = []
    network = training.network
    batch = training.sampler.mixture(4, torch.Generator(), 0.9)
    images = network.fetch(batch.tokens, torch.Generator())
    for loss in (network.loss, torch.compile(network.loss, fullgraph=True, dynamic=False, backend="aot_eager")):
        gradients.append(
            torch.autograd.grad(loss(images, batch.labels), [p for p in network.parameters() if p.requires_grad])
        )
    assert_close(*gradients, atol=2e-3, rtol=1e-2)


def test_a_missing_compiler_changes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    # Past the cache, which may hold another test's kernels.
    monkeypatch.setattr("mechicl.training.step.compile_kernels", inspect.unwrap(compile_kernels))
    asked, plain = (trainer("frozen", "cpu", compile) for compile in (True, False))
    assert_close(weights_after(asked, 2), weights_after(plain, 2), atol=0, rtol=0)
    assert "training goes on without" in capsys.readouterr().err


def weights_after(training, steps):
    for _ in range(steps):
        training.advance()
    return training.network.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("error", [AssertionError(), torch._dynamo.exc.FailOnRecompileLimitHit("limit reached")])
def test_any_failure_to_compile_falls_back_to_the_plain_step(error, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: mock.Mock(side_effect=error))
    asked, plain = (trainer("frozen", "cpu", compile, clamp="copy") for compile in (True, False))
    assert_close(weights_after(asked, 2), weights_after(plain, 2), atol=0, rtol=0)
    assert f"Could not compile ({str(error) or 'AssertionError'})" in capsys.readouterr().err


def test_a_failed_capture_falls_back_to_the_plain_step_and_loses_no_step(monkeypatch, capsys):
    @contextmanager
    def failing_capture(graph, stream):
        """As on a GPU, the update's work is recorded and not done."""
        with mock.patch.object(asked.update, "_update"):
            yield
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda, "graph", failing_capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    asked = trainer("frozen", "cpu")
    plain = trainer("frozen", "cpu")
    asked.update.graphed = True
    assert_close(weights_after(asked, 6), weights_after(plain, 6), atol=0, rtol=0)
    assert not asked.update.captured and capsys.readouterr().err.count("Could not capture") == 1


@pytest.mark.parametrize("schedule", ["linear-tail", "inverse-sqrt", "constant"])
def test_no_schedule_goes_below_zero(schedule):
    rates = [learning_rate(SMOKE.override({"schedule": schedule}), step) for step in range(1, 3 * SMOKE.steps)]
    assert min(rates[: SMOKE.steps]) > 0 and min(rates) >= 0


def test_the_paper_s_presets_keep_float32_on_a_gpu_that_has_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    found = {name: wants_bf16(config, torch.device("cuda")) for name, config in PRESETS.items()}
    assert found == {"quick": True, "paper": False, "paper-28": False, "smoke": True}
    assert wants_bf16(PRESETS["paper"].override({"precision": "bf16"}), torch.device("cuda"))


def test_the_accelerator_s_encoder_is_channels_last_from_its_stem_on():
    encoder = Encoder(28, False, stream(0))
    layouts = []
    for unit in (encoder.stem, encoder.blocks[0]):
        unit.register_forward_hook(lambda _, inputs, output: layouts.append(output.stride(1)))
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        for size, groups in [(28, 0), (105, 0), (28, 2)]:
            encoder.image_size = size
            encode(encoder, torch.rand(4, size, size), groups)
    assert layouts == [1] * 6


def test_recurrent_cells_stay_out_of_cuda_s_autocast():
    model = Recurrent(SMOKE.override({"architecture": "lstm"}), 10, stream(0))
    seen = []
    model.cells.register_forward_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled("cuda")))
    torch.set_autocast_enabled("cuda", True)
    try:
        model.states(torch.zeros(1, 17, 64))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert seen == [False]


def test_the_probes_check_themselves_without_tf32_and_put_it_back(model, unrelated, monkeypatch):
    seen = []

    def spy(*args):
        seen.append(torch.get_float32_matmul_precision())
        return run(*args)

    monkeypatch.setattr("probes.backends.weights.forward.run", spy)
    torch.set_float32_matmul_precision("high")
    try:
        probes.patch_activations(model, *unrelated, "z", method="fast")
        assert seen == ["highest"] and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_zipf_s_law_holds_where_randint_has_32_bits(monkeypatch):
    sampler = trainer("frozen", "cpu").sampler
    randint = torch.randint
    rng = stream(0)

    def narrow(*args, generator, **kwargs):
        drawn = randint(*args, generator=generator, **kwargs)
        return drawn % 2**31 if generator is rng else drawn

    monkeypatch.setattr(torch, "randint", narrow)
    monkeypatch.setattr("mechicl.seeds._NARROW_DEVICES", ("cpu",))
    commonest = (sampler.mixture(2000, rng, 0.0).classes == 63).float().mean()
    assert commonest.item() == pytest.approx(1 / sum(1 / rank for rank in range(1, 65)), abs=0.01)
