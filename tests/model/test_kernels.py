"""The C++ kernels against the plain modules, which run in float64."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mechicl.config import PRESETS
from mechicl.model.encoder import Encoder
from mechicl.seeds import stream
from mechicl.training.fast.kernels.encoder import encode_groups
from mechicl.training.fast.kernels.library import compile_kernels
from mechicl.training.fast.kernels.transformer import transformer_logits
from mechicl.training.inputs import RunInputs
from mechicl.training.network import Network
from mechicl.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
CPU = torch.device("cpu")
SMALL = {"data": "glyphs", "classes": 16, "heldout_characters": 2, "layers": 2, "warmup_steps": 5, "snapshots": 0}
CAPABILITY = torch.backends.cpu.get_cpu_capability()
# Registers of 4, 8 and 16 lanes, as far as this processor has them.
TARGETS = ["-O3", *["-march=haswell"] * CAPABILITY.startswith("AVX"), *["-march=native"] * (CAPABILITY == "AVX512")]


def shaken(module):
    """No gain is one, and no bias or last scale of a block is zero."""
    rng = stream(1)
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=rng)
    return module


def assert_same_gradients(ours, reference, tolerance):
    scale = torch.cat([parameter.grad.flatten() for parameter in reference.parameters()]).abs().mean()
    for (name, found), expected in zip(ours.named_parameters(), reference.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() < tolerance * (expected.grad.norm() + scale), name


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("size", "each", "d_model"), [(28, 7, 64), (17, 8, 16)])
def test_the_encoder_s_outputs_gradients_and_running_averages(target, size, each, d_model):
    encoder = shaken(Encoder(size, False, stream(0), d_model=d_model))
    reference = copy.deepcopy(encoder).double()
    images = torch.rand(16 * each, size, size, generator=stream(2))
    found = encode_groups(compile_kernels(8, target), encoder, images, 16)
    expected = reference(images.double(), 16)
    weights = torch.randn(found.shape, generator=stream(3))
    for output in (found, expected):
        (output * weights).sum().backward()
    assert_close(found, expected.float(), atol=2e-3, rtol=1e-3)
    assert_close(dict(encoder.named_buffers()), dict(reference.named_buffers()), atol=1e-4, rtol=0, check_dtype=False)
    # A ReLU's input that rounds to the other side of zero changes a gradient by far more than the rounding.
    assert_same_gradients(encoder, reference, 1e-2)


@pytest.mark.parametrize(
    ("target", "shape"),
    [*((target, {}) for target in TARGETS), (TARGETS[-1], {"d_model": 18, "heads": 3, "mlp_width": 0, "pairs": 3})],
)
def test_the_transformer_s_logits_and_gradients(target, shape):
    config = PRESETS["smoke"].override(SMALL | {"encoder_steps": 0} | shape)
    model = shaken(Network(config, RunInputs(config).prepare(CPU), bf16=False).transformer)
    # Attention so sharp that the kernels' exponential reaches its bound.
    model.blocks[1].W_QKV.data *= 4
    reference = copy.deepcopy(model).double()
    rng = stream(2)
    images = torch.randn(19, config.pairs + 1, config.d_model, generator=rng)
    labels = torch.randint(16, images.shape[:2], generator=rng)
    found = transformer_logits(compile_kernels(config.d_model // config.heads, target), model, images, labels)
    expected = reference(images.double(), labels)
    for logits in (found, expected):
        F.cross_entropy(logits, labels[:, -1]).backward()
    assert_close(found, expected.float(), atol=1e-4, rtol=1e-4)
    assert_same_gradients(model, reference, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"batch_size": 5, "freeze": "W_E,L0H1"}], ids=["paper", "odd"])
def test_a_compiled_run_follows_the_plain_one(settings):
    config = PRESETS["paper-28"].override(SMALL | settings)
    losses = []
    images = RunInputs(config).prepare(CPU)
    for compile in (False, True):
        trainer = Trainer(config, images, CPU, compile)
        for _ in range(8):
            trainer.advance()
        losses.append(trainer.update.loss_sum.item())
    assert trainer.update.compiled and losses[1] == pytest.approx(losses[0], rel=1e-3)
