import copy
import json

import haiku_fixture
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mechicl
from mechicl import MechiclError
from mechicl.config import PRESETS
from mechicl.model.architecture import initial_weights, prefixed
from mechicl.model.encoder import Encoder, max_pool, same_padding
from mechicl.model.fast_encoder import encode
from mechicl.seeds import stream
from mechicl.training.fast.transformer import FastTransformer
from mechicl.training.inputs import RunInputs


def test_the_authors_logits(reference):
    haiku_fixture.check_against_the_authors(reference)


def test_weights_in_the_authors_layout_give_the_recorded_logits(tmp_path):
    fixture = np.load(haiku_fixture.FILE)
    logits = haiku_fixture.seeded_logits(json.loads(fixture["shapes"].item()), tmp_path)
    assert_close(logits, torch.from_numpy(fixture["logits"]), atol=1e-4, rtol=0)
    with pytest.raises(MechiclError, match="tokenize"):
        mechicl.sample_episodes(mechicl.load(tmp_path / "seeded.npz"), "icl", 2)


def test_a_bad_npz_is_refused(tmp_path):
    np.savez(tmp_path / "other.npz", x=np.zeros(3))
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], dtype=object))
    for name, message in [("other", "has no array"), ("pickled", "numeric arrays")]:
        with pytest.raises(MechiclError, match=message):
            mechicl.load(tmp_path / f"{name}.npz")


@pytest.mark.parametrize(("layers", "count"), [(12, 831_479), (2, 331_639)])
def test_the_paper_s_parameter_counts(layers, count):
    config = PRESETS["paper"].override({"layers": layers})
    encoder = Encoder(105, False, stream(0))
    model = mechicl.HookedModel(
        initial_weights(config, 1623, stream(0)) | prefixed("encoder.", encoder.state_dict()), config
    )
    assert sum(p.numel() for p in model.encoder.parameters()) == 22_176
    assert sum(p.numel() for p in model.parameters()) == count


def test_the_paper_s_initial_scales():
    weights = initial_weights(PRESETS["paper"], 1623, stream(0))
    for name, std in [
        ("embed.W_E", 0.0176),
        ("unembed.W_U", 1 / 8),
        ("blocks.9.attn.W_O", 1 / 8),
        ("blocks.9.mlp.W_out", 1 / 16),
    ]:
        assert weights[name].std().item() == pytest.approx(std, rel=0.02)


@pytest.mark.parametrize(("preset", "std"), [("paper", 0.8796), ("paper-28", 0.8796), ("quick", 1)])
def test_the_initial_scale_of_the_convolutions(preset, std):
    config = PRESETS[preset].override({"data": "glyphs", "classes": 2, "joint": True, "encoder_steps": 0})
    kernels = [value for value in RunInputs(config).encoder(torch.device("cpu")).values() if value.ndim == 4]
    scaled = torch.cat([kernel.flatten() * kernel[0].numel() ** 0.5 for kernel in kernels])
    assert scaled.std().item() == pytest.approx(std, rel=0.015)


@pytest.mark.parametrize(
    ("size", "kernel", "expected"), [(105, 7, (3, 3)), (28, 7, (2, 3)), (14, 3, (0, 1)), (14, 1, (0, 0))]
)
def test_same_padding(size, kernel, expected):
    assert same_padding(size, kernel, 2) == expected


@pytest.mark.parametrize("size", [7, 14])
def test_pooling_pads_as_tensorflow_does(size):
    x = torch.randn(2, 3, size, size, generator=stream(0))
    assert max_pool(x).equal(F.max_pool2d(F.pad(x, same_padding(size, 3, 2) * 2, value=-torch.inf), 3, 2))


@pytest.mark.parametrize(("size", "invert"), [(28, True), (105, False)])
@pytest.mark.parametrize(("training", "groups"), [(True, 0), (True, 3), (False, 3)])
def test_the_fast_encoder_is_the_plain_one(size, invert, training, groups):
    rng = stream(0)
    plain = Encoder(size, invert, rng).double().train(training)
    with torch.no_grad():
        for parameter in plain.parameters():
            parameter += 0.5 * torch.randn(parameter.shape, generator=rng) * (parameter.ndim == 1)
        plain.stem.norm.weight[:9] *= -1
    fast = copy.deepcopy(plain)
    images = torch.rand(12, size, size, generator=rng).double()
    outputs = plain(images, groups), encode(fast, images, groups)
    for output in outputs:
        output.sin().sum().backward()
    assert_close(*outputs)
    assert_close(fast.state_dict(), plain.state_dict())
    assert_close([p.grad for p in fast.parameters()], [p.grad for p in plain.parameters()])


def test_each_group_is_normalised_as_if_it_were_the_batch():
    encoder = Encoder(28, False, stream(0)).double()
    images = torch.rand(12, 28, 28, generator=stream(0)).double()
    for block in encoder.blocks:
        torch.nn.init.ones_(block.widen.norm.weight)
    alone = [copy.deepcopy(encoder) for _ in range(2)]
    assert_close(encoder(images, 2), torch.cat([each(part) for each, part in zip(alone, images.chunk(2), strict=True)]))
    # The last unit sees one pixel of six images, and PyTorch's own running variance is corrected for that.
    ours, *theirs = (each.blocks[-1].widen.norm for each in (encoder, *alone))
    assert_close(ours.running_mean, sum(norm.running_mean for norm in theirs) / 2)
    assert_close(ours.running_var - 0.9, sum(norm.running_var - 0.9 for norm in theirs) / 2 * 5 / 6)


def test_the_fast_transformer_is_the_hooked_one_and_so_are_its_gradients(model):
    batch = mechicl.sample_episodes(model.double(), "bursty", 6)
    fast = FastTransformer(model.state_dict(), 3, 17).double()
    logits = model(batch.tokens)[:, -1], fast(model.embed(batch.tokens[:, ::2]).detach(), batch.labels)
    assert_close(*logits)
    for each, module in zip(logits, (model, fast), strict=True):
        F.cross_entropy(each, batch.labels[:, -1]).backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
    assert_close(fast.weights(), {name: model.get_parameter(name) for name in fast.weights()})


def test_tokens_and_pixels_give_the_same_logits(smoke_run):
    model = mechicl.load(smoke_run, data="glyphs")
    batch = mechicl.sample_episodes(model, "bursty", 4)
    images = model.pixels(batch.tokens)
    before = model(batch.tokens)
    assert_close(model.forward_images(images, batch.labels), before, atol=0.01, rtol=0)
    first = model.tokenize(images, batch.labels)
    second = model.tokenize(images.flip(0), batch.labels)
    assert_close(model(first), model.forward_images(images, batch.labels), atol=1e-3, rtol=0)
    assert not model(second).allclose(model(first), atol=0.01)
    assert model(batch.tokens).equal(before)


def test_images_of_any_size_and_no_sight_of_the_answer(model):
    images = torch.rand(2, 9, 40, 63, generator=stream(0))
    labels = torch.arange(18).view(2, 9)
    assert model.forward_images(images, labels).shape == (2, 17, 70)
    assert model.forward_images(images, labels).equal(model.forward_images(images, labels[:, :8]))


def test_the_model_is_causal(model, unrelated):
    tokens = unrelated[0]
    assert_close(model(tokens[:, :6]), model(tokens)[:, :6])
    assert_close(model.query_logits(tokens), model(tokens)[:, -1])


def test_a_hook_that_would_never_run_is_not_silent(model, unrelated, recwarn):
    model.run_with_cache(unrelated[0])
    assert not recwarn
    with pytest.raises(MechiclError, match="set_use_hook_mlp_in"), model.hooks([("blocks.0.hook_mlp_in", print)]):
        model(unrelated[0])


def test_bad_input_is_refused(model, unrelated):
    images = torch.ones(1, 9, 28, 28)
    labels = torch.zeros(1, 9, dtype=torch.long)
    tokens = unrelated[0]
    for call, message in [
        (lambda: model(tokens.float()), "integer tokens"),
        (lambda: model(tokens + 10_000), "out of range"),
        (lambda: model(tokens.repeat(1, 2)), "1 to 17"),
        (lambda: model(mechicl.sample_episodes(model, "icl", 1)), "batch.tokens"),
        (lambda: model("hello"), "reads no text"),
        (lambda: model.forward_images(images * 255, labels), "divide"),
        (lambda: model.forward_images(images[:, :8], labels), r"\[n, 9, height, width\]"),
        (lambda: model.tokenize(images, labels + 70), "labels 0 to 69"),
        (lambda: model.pixels(tokens), "data="),
        (lambda: model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.attn.hook_result", print)]), "set_use_attn_result"),
    ]:
        with pytest.raises(MechiclError, match=message):
            call()
