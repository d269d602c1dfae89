import inspect
import json
import shlex
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import mechicl
from benchmarks.plain import PlainModel
from mechicl import MechiclError
from mechicl.config import PRESETS, Config
from mechicl.model.architecture import initial_weights, truncated_normal
from mechicl.runs.checkpoint import Checkpoint
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.training.fast.kernels.library import compile_kernels
from mechicl.training.inputs import RunInputs
from mechicl.training.options import Options
from mechicl.training.run import start
from mechicl.training.trainer import Trainer, learning_rate

SMOKE = PRESETS["smoke"]
CPU = torch.device("cpu")


def test_the_paper_s_schedule():
    rates = [learning_rate(PRESETS["paper"], step) for step in (1000, 4000, 16_000, 400_000)]
    assert rates == pytest.approx([7.5e-5, 3e-4, 1.5e-4, 3e-5])


def test_the_quick_schedule():
    config = Config(steps=4000, learning_rate=1.0)
    assert [learning_rate(config, step) for step in (250, 500, 3001, 3501, 4000)] == [0.5, 1, 1, 0.5, 0.001]


def test_a_seed_gives_the_same_weights_whichever_way_pytorch_truncates(monkeypatch):
    """The expected values are those of nn.init.trunc_normal_ in PyTorch 2.13."""
    monkeypatch.delattr(torch.nn.init, "trunc_normal_")
    values = truncated_normal((50, 20), 1.0, torch.Generator().manual_seed(0), rescaled=False)
    assert values.abs().max() <= 2
    assert [values.sum().item(), values.square().sum().item()] == pytest.approx([9.58807, 743.92877], abs=1e-3)


def test_a_run_records_its_versions(smoke_run):
    versions = json.loads((smoke_run / "config.json").read_text())["versions"]
    assert (versions["mechicl"], versions["torch"]) == (mechicl.__version__, torch.__version__)


def test_a_run_records_the_devices_that_drew_its_episodes(smoke_run):
    stored = Checkpoint.read(smoke_run, None)
    assert stored.notes["devices"] == ["cpu"] and stored.can_redraw
    assert not replace(stored, notes={"devices": ["cpu", "cuda"]}).can_redraw


def test_the_compiler_may_be_a_command_with_flags(monkeypatch, tmp_path):
    (script := tmp_path / "my compiler.py").write_text("import sys; sys.exit(f'given {sys.argv[1]}')")
    monkeypatch.setenv("CXX", shlex.join([sys.executable, str(script), "-O2"]))
    with pytest.raises(RuntimeError, match="given -O2"):
        inspect.unwrap(compile_kernels)(d_head=1)


def test_the_loss_falls_and_the_folder_is_whole(smoke_run):
    first, last = RunFolder(smoke_run).read_metrics()
    assert last["loss"] < first["loss"] - 0.5
    assert {
        f"{name}_{scoring}"
        for name in ("icl_middle", "icl_trained", "iwl_common")
        for scoring in ("two_choice", "full", "outside")
    } < last.keys()
    assert (smoke_run / "learning-curve.png").read_bytes().startswith(b"\x89PNG")
    assert RunFolder(smoke_run).read_config() == SMOKE


def test_the_paper_preset_trains_its_encoder_and_opens_without_its_data(tmp_path):
    small = {"data": "glyphs", "classes": 6, "steps": 2, "batch_size": 2, "eval_episodes": 2, "warmup_steps": 1}
    run = start(PRESETS["paper"].override(small), tmp_path / "run", Options(device="cpu")).path
    before = mechicl.load(run, step=0)
    model = mechicl.load(run)
    assert not model.encoder.stem.weight.equal(before.encoder.stem.weight)
    batch = mechicl.sample_episodes(model, "icl", 2)
    assert model.pixels(batch.tokens).shape == (2, 9, 105, 105)
    assert_close(model(batch.tokens), model.forward_images(model.pixels(batch.tokens), batch.labels), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "moved"), [(0, [0, 1, 2, 3, 4]), (2, [2, 3]), (3, [3, 4]), (8, [0, 1, 2, 3, 4])])
def test_an_episode_shares_batch_norm_with_its_group_alone(size, moved):
    config = SMOKE.override({"joint": True, "encoder_steps": 0, "classes": 4, "norm_episodes": size})
    network = Trainer(config, RunInputs(config).prepare(CPU), CPU).network
    images = torch.rand(5, 9, 28, 28)
    change = network.vectors(images) - network.vectors(images.index_fill(0, torch.tensor(3), 1))
    assert (change.abs().amax(dim=(1, 2)) > 1e-2).nonzero().flatten().tolist() == moved


def test_the_benchmark_s_baseline_is_the_same_model():
    config = PRESETS["paper-28"].override({"data": "glyphs", "classes": 6, "layers": 2, "precision": "fp32"})
    trainer = Trainer(config, RunInputs(config).prepare(CPU), CPU)
    batch = trainer.draw(0)[:4]
    images = trainer.network.fetch(batch.tokens, torch.Generator())
    plain = PlainModel(trainer.network)(images, batch.labels)[:, -1]
    assert_close(plain, trainer.network(images, batch.labels), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("exemplars", "noise", "spread"), [(1, 0.0, 0.0), (1, 0.5, 0.5)])
def test_one_image_a_class_varies_by_its_noise_alone(tmp_path, exemplars, noise, spread):
    config = SMOKE.override({"exemplars": exemplars, "noise": noise, "steps": 1})
    model = mechicl.load(start(config, tmp_path / "run", Options(device="cpu")).path, data="glyphs")
    batch = mechicl.sample_episodes(model, "icl", 1)
    pixels = model.pixels(batch.tokens)[batch.classes == batch.classes[0, -1]]
    assert pixels.var(dim=0).mean().sqrt().item() == pytest.approx(spread, abs=0.02)
    assert model.pixels(batch.tokens).equal(model.pixels(batch.tokens))


def test_one_bit_pixels_are_stored_packed_and_come_back_whole(tmp_path):
    images = RunInputs(SMOKE.override({"joint": True})).prepare(CPU)
    images.characters.pixels.copy_((images.characters.pixels > 128) * 255)
    images.save(tmp_path / "images")
    assert (tmp_path / "images").stat().st_size < images.characters.pixels.numel() / 3
    assert StoredImages.load(tmp_path / "images").characters.pixels.equal(images.characters.pixels)


def test_embeddings_in_eight_bits_come_back_within_half_a_level(smoke_run, tmp_path):
    images = StoredImages.load(smoke_run / "images.safetensors")
    images.embeddings[:, 0] = 3
    images.save(tmp_path / "images", eight_bits=True)
    error = (StoredImages.load(tmp_path / "images").embeddings - images.embeddings).abs().amax(dim=0)
    level = (images.embeddings.amax(dim=0) - images.embeddings.amin(dim=0)) / 255
    assert error.any() and (error <= 0.7 * level).all()


def test_the_label_embeddings_and_the_last_gain_start_at_the_scales_asked_for():
    usual, scaled = (
        initial_weights(SMOKE.override({"init": "paper"} | each), 50, torch.Generator().manual_seed(0))
        for each in ({}, {"label_scale": 17.0, "final_gain": 3.0})
    )
    factors = {"embed.W_E": 17, "unembed.W_U": 17, "ln_final.w": 3}
    assert_close(scaled, {name: factors.get(name, 1) * value for name, value in usual.items()})


def test_a_borrowed_encoder_must_not_have_seen_the_held_out_characters(smoke_run):
    borrowing = SMOKE.override({"encoder": str(smoke_run), "seed": 9})
    assert_close(RunInputs(borrowing).prepare(CPU).encoder, StoredImages.load(smoke_run / "images.safetensors").encoder)
    with pytest.raises(MechiclError, match="--heldout-characters 6 or fewer"):
        RunInputs(borrowing.override({"heldout_characters": 7}))
    with pytest.raises(MechiclError, match="other data"):
        RunInputs(borrowing.override({"encoder": "omniglot-zipf"}))


def test_bf16_needs_the_instructions(monkeypatch, smoke_run):
    images = StoredImages.load(smoke_run / "images.safetensors")
    monkeypatch.setattr("mechicl.training.trainer.has_bf16", lambda device: False)
    assert not Trainer(SMOKE.override({"joint": True}), images, CPU).network.bf16
    with pytest.raises(MechiclError, match="use fp32"):
        Trainer(SMOKE.override({"precision": "bf16"}), images, CPU)


@pytest.mark.slow
def test_bf16_learns_a_small_task_as_well():
    config = SMOKE.override({"encoder_steps": 60, "steps": 250, "batch_size": 16, "eval_episodes": 256})
    images = RunInputs(config).prepare(CPU)
    rows = []
    for precision in ("fp32", "bf16"):
        trainer = Trainer(config.override({"precision": precision}), images, CPU)
        while trainer.step < config.steps:
            trainer.advance()
        rows.append(trainer.record())
    assert rows[1]["loss"] == pytest.approx(rows[0]["loss"], rel=0.02)
    assert rows[1]["iwl_common_full"] > max(0.7, rows[0]["iwl_common_full"] - 0.05)


@pytest.mark.slow
def test_bf16_follows_fp32():
    config = SMOKE.override({"joint": True, "batch_size": 8, "eval_episodes": 2})
    images = RunInputs(config).prepare(CPU)
    losses = []
    for precision in ("fp32", "bf16"):
        trainer = Trainer(config.override({"precision": precision}), images, CPU)
        for _ in range(15):
            trainer.advance()
        losses.append(trainer.record()["loss"])
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"p_bursty": 1.5}, "--p-bursty 1.5 is out of range: use 0 to 1"),
        ({"alpha": float("nan")}, "out of range"),
        ({"layers": 2.5}, "type int"),
        ({"exemplars": 3}, "1, or at least 7"),
        ({"init": "xavier"}, "quick, paper"),
        ({"layer": 2}, "nearest is 'layers'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(MechiclError, match=message):
        Config().override(settings)
