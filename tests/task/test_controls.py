"""The episodes of the open controls, and of the evaluations that tell the strategies apart."""

import pytest
import torch

import mechicl
from mechicl.config import PRESETS, Config
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.seeds import stream
from mechicl.task.layout import Layout
from mechicl.task.sampler import Sampler
from mechicl.training.inputs import RunInputs
from mechicl.training.trainer import Trainer

CPU = torch.device("cpu")


@pytest.mark.parametrize("alpha", [0.0, 0.9])
@pytest.mark.parametrize("supports", [1, 2, 3, 4])
def test_repetition_is_exact_and_leaves_each_class_s_exposure_alone(alpha, supports):
    config = Config(classes=400, alpha=alpha, supports=supports)
    n = 20_000
    classes = Sampler(Layout.plan(config, 423), torch.full((423,), 7), config).mixture(n, stream(0), 1.0).classes
    repeats = (classes[:, :, None] == classes[:, None]).sum(dim=2).sort(dim=1).values
    assert (
        repeats
        == torch.tensor(sorted([1] * (8 - 2 * supports) + [supports] * supports + [supports + 1] * (supports + 1)))
    ).all()
    assert ((classes[:, :8] == classes[:, 8:]).sum(dim=1) == supports).all()
    law = torch.arange(400, 0, -1.0) ** -alpha
    expected = n * law / law.sum()
    for slot in (0, 7, 8):
        # Chi-squared with 399 degrees of freedom passes 520 once in 20,000 times.
        assert ((classes[:, slot].bincount(minlength=400) - expected) ** 2 / expected).sum() < 520


def test_cycling_keeps_the_skew_at_any_time_and_evens_the_exposure(smoke_run):
    config = PRESETS["smoke"].override({"cycle_ranks": True, "steps": 1000})
    trainer = Trainer(config, StoredImages.load(RunFolder(smoke_run).images_file), CPU)
    queries = torch.cat([trainer.draw(number).classes[:, -1] for number in range(10)])
    assert ((queries.bincount() - 500).abs() < 90).all()
    assert all(0.15 < window.bincount().max() / 500 < 0.28 for window in queries.view(64, 500))


def test_flipped_and_label_only_episodes(model):
    flipped, hinted = (mechicl.sample_episodes(model, kind, 2000) for kind in ("flipped", "label_only"))
    assert flipped.answers[:, 1].equal(flipped.classes[:, -1]) and (flipped.labels != flipped.classes).all()
    assert hinted.answers[:, 0].equal(hinted.classes[:, -1])
    assert (hinted.classes[:, :8, None] != hinted.labels[:, None]).all()
    for batch in (flipped, hinted):
        # Neither of the two labels is the commoner one more often, so frequency alone scores chance.
        assert abs(torch.gt(*batch.answers.T).float().mean() - 0.5) < 0.04


def test_stored_noise_goes_through_the_encoder():
    def spread(noise):
        settings = {"classes": 4, "exemplars": 1, "noise": noise, "noise_draws": 16, "encoder_steps": 0}
        images = RunInputs(PRESETS["smoke"].override(settings)).prepare(CPU)
        assert images.counts.tolist() == [16] * 10 and images.characters is None
        embeddings = images.embeddings.float().view(10, 16, 64)
        return embeddings.var(dim=1).sum() / embeddings.mean(dim=1).var(dim=0).sum() / 10

    assert 0 < 5 * spread(0.05) < spread(0.5)


@pytest.mark.parametrize(("glyphs", "transforms"), [(1623, 8), (12_823, 1)])
def test_enough_glyphs_need_no_rotation(glyphs, transforms):
    assert Layout.plan(Config(glyphs=glyphs), glyphs).transforms == transforms
