"""The study must name a fault that was planted in a healthy band of labels, and acquit the other explanations."""

import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl.analysis.failure.calibration import Calibration
from mechicl.analysis.failure.interventions import HYPOTHESES, Trial
from mechicl.analysis.failure.repairs import amplified, rerouted
from mechicl.analysis.failure.study import study_band
from mechicl.analysis.failure.verdict import causes
from mechicl.seeds import stream

HEALTHY = slice(12_800 - 5000, 12_800 - 2999)


@pytest.fixture
def model():
    with torch.no_grad():
        yield mechicl.load("omniglot-zipf-2l")


def finding(model):
    calibration = Calibration(model, seed=0)
    return study_band(calibration, next(band for band in calibration.bands if band.ranks == (3000, 5000)), 256)


def test_the_band_is_healthy_to_begin_with(model):
    assert finding(model).effects == {}


def test_a_planted_prior(model):
    model.b_U[HEALTHY] -= 6
    found = finding(model)
    assert causes(found)[0] == "prior (biases)"
    assert not {"weak copy", "failed match", "suppression"} & set(causes(found))


def test_a_planted_weak_copy(model):
    rows = model.W_E[HEALTHY]
    rows.copy_(0.6 * rows + 0.8 * rows[torch.randperm(len(rows), generator=stream(0))])
    found = finding(model)
    assert causes(found)[0] == "weak copy"
    assert not {"prior (biases)", "prior (norms)", "failed match", "suppression"} & set(causes(found))


def plant(model, name, change):
    """Changes an activation at the query, in episodes whose labels are of the healthy band."""
    seen = {}
    forward = model.to_tokens
    model.to_tokens = lambda tokens: seen.update(tokens=tokens) or forward(tokens)

    def hook(activation, hook):
        labels = seen["tokens"][:, 1::2]
        chosen = (labels[:, 0] >= HEALTHY.start) & (labels[:, 0] < HEALTHY.stop)
        return torch.where(chosen.view(-1, *[1] * (activation.ndim - 1)), change(activation, labels), activation)

    model.add_perma_hook(name, hook)


def test_a_planted_failed_match(model):
    plant(model, "blocks.1.attn.hook_attn_scores", lambda scores, labels: 0.35 * scores)
    found = finding(model)
    assert causes(found)[0] == "failed match" and "suppression" not in causes(found)


def test_a_planted_veto(model):
    def veto(output, labels):
        directions = model.tokens_to_residual_directions(labels).mean(dim=1, keepdim=True)
        return output - 8 * directions / directions.norm(dim=-1, keepdim=True)

    plant(model, "blocks.1.hook_mlp_out", veto)
    found = finding(model)
    assert causes(found)[0] == "suppression" and "failed match" not in causes(found)


def test_no_intervention_or_repair_knows_the_answer(model):
    """Calling the other label the right one must change nothing."""
    calibration = Calibration(model, seed=0)
    batches = [
        calibration.episodes(band, 8, 1) for band in (calibration.bands[0], calibration.anchor, calibration.bands[1])
    ]
    misled = [
        mechicl.Episodes(batch.tokens, batch.classes, torch.cat([batch.labels[:, :8], batch.answers[:, 1:]], dim=1))
        for batch in batches
    ]
    honest, other = (Trial(calibration, *each, batches[0].tokens[:, 0]) for each in (batches, misled))
    for test in HYPOTHESES:
        assert_close(test.run(honest, False), test.run(other, False), atol=2e-3, rtol=0)
        assert not test.run(honest, False).allclose(honest.logits, atol=0.01)
    assert (rerouted(calibration, batches[0].tokens, (1.0,))[0] >= honest.logits - 1e-4).all(), (
        "rerouting masks nothing"
    )


def test_running_the_query_alone_gives_what_the_whole_episode_gives(model):
    calibration = Calibration(model, seed=0)
    batches = [calibration.episodes(band, 8, 1) for band in calibration.bands[:3]]
    found = []
    for _ in range(2):
        trial = Trial(calibration, *batches, batches[0].tokens[:, 0])
        found.append(
            [test.run(trial, False) for test in HYPOTHESES] + amplified(calibration, batches[0].tokens, (2.0,))
        )
        # Any hook makes it run whole.
        model.add_perma_hook("hook_embed", lambda x, hook: x)
    assert_close(*found, atol=1e-3, rtol=0)
