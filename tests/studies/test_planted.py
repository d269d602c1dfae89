"""The study must name a fault that was planted in a healthy band of labels, and no other."""

import pytest
import torch
from mechicl.studies.failure.effects import recall_episodes
from torch.testing import assert_close

import mechicl
from mechicl.seeds import stream
from mechicl.studies.failure.findings import study_band
from mechicl.studies.failure.interventions import HYPOTHESES, BandWeights, Trial
from mechicl.studies.failure.study import healthiest_reference
from mechicl.studies.failure.verdict import causes
from mechicl.studies.repair.study import amplified, rerouted
from mechicl.studies.shared.bonus import bonus_that_costs, tolerance, with_bonus
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import score_episodes

HEALTHY = slice(12_800 - 5000, 12_800 - 2999)


@pytest.fixture
def model():
    with torch.no_grad():
        yield mechicl.load("omniglot-zipf-2l")


def finding(model):
    reference = Reference(model, seed=0)
    return study_band(reference, next(band for band in reference.bands if band.ranks == (3000, 5000)), 128)


def test_the_band_is_healthy_to_begin_with(model):
    assert finding(model).effects == {}


def plant(model, name, change):
    """Changes an activation in episodes whose labels are of the healthy band."""
    seen = {}
    forward = model.to_tokens
    model.to_tokens = lambda tokens: seen.update(tokens=tokens) or forward(tokens)

    def hook(activation, hook):
        labels = seen["tokens"][:, 1::2]
        chosen = (labels[:, 0] >= HEALTHY.start) & (labels[:, 0] < HEALTHY.stop)
        return torch.where(chosen.view(-1, *[1] * (activation.ndim - 1)), change(activation, labels), activation)

    model.add_perma_hook(name, hook)


def mix_embeddings(model):
    rows = model.W_E[HEALTHY]
    rows.copy_(0.6 * rows + 0.8 * rows[torch.randperm(len(rows), generator=stream(0))])


def veto(model):
    def change(output, labels):
        directions = model.tokens_to_residual_directions(labels).mean(dim=1, keepdim=True)
        return output - 8 * directions / directions.norm(dim=-1, keepdim=True)

    plant(model, "blocks.1.hook_mlp_out", change)


FAULTS = {
    "low output biases": lambda model: model.b_U[HEALTHY].sub_(6),
    "small output norms": lambda model: model.W_U[:, HEALTHY].mul_(0.6),
    "small embeddings": lambda model: model.W_E[HEALTHY].mul_(0.25),
    "misalignment": mix_embeddings,
    "failed match": lambda model: plant(model, "blocks.1.attn.hook_attn_scores", lambda scores, _: 0.35 * scores),
    "suppression": veto,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_one_planted_fault_gets_one_verdict(model, name):
    FAULTS[name](model)
    assert causes(finding(model)) == [name]


def test_a_fault_in_the_middle_ranks_moves_the_reference(model):
    assert healthiest_reference(Reference(model, seed=0)).band.ranks == (800, 1200)
    model.W_U[:, 12_800 - 1200 : 12_800 - 799] *= 0.6
    assert healthiest_reference(Reference(model, seed=0)).band.ranks == (3000, 5000)


@pytest.mark.slow
@torch.no_grad()
def test_it_moves_in_a_model_whose_every_band_fails():
    model = mechicl.load("omniglot-paper-28")
    assert healthiest_reference(Reference(model, seed=0)).band.ranks == (800, 1200)
    model.W_U[:, 12_800 - 1200 : 12_800 - 799] *= 0.6
    reference = healthiest_reference(Reference(model, seed=0))
    [band] = [band for band in reference.bands if band.ranks == (800, 1200)]
    assert causes(study_band(reference, band, 128)) == ["small output norms"]


def test_the_control_is_the_largest_bonus_that_costs_no_more(model):
    reference = Reference(model, seed=0)
    batch = recall_episodes(reference, reference.bands[1], 64, seed=1)
    assert not (batch.classes[:, :-1] == batch.classes[:, -1:]).any()
    logits = model.query_logits(batch.tokens)
    answers = batch.labels[:, -1]
    right = logits.argmax(dim=1) == answers
    for lost in (0, 5):
        bonus = bonus_that_costs(tolerance(score_episodes(model, batch))[right], lost)
        kept = [(with_bonus(logits, batch.tokens, b).argmax(dim=1) == answers).sum() for b in (bonus, 1.002 * bonus)]
        assert kept[0] == right.sum() - lost > kept[1]


def test_running_the_query_alone_gives_what_the_whole_episode_gives(model):
    """Every intervention changes something, is given no answer, and leaves the weights as they were."""
    reference = Reference(model, seed=0)
    before = {k: v.clone() for k, v in model.state_dict().items()}
    edited = BandWeights(reference, reference.bands[0])
    found = []
    tokens = reference.bands[0].episodes(model, 8, 1).tokens
    for _ in range(2):
        trial = Trial(edited, tokens, torch.arange(8)[:, None])
        found.append([test.run(trial) for test in HYPOTHESES] + amplified(reference, tokens, (2.0,)))
        # Any hook makes it run whole.
        model.add_perma_hook("hook_embed", lambda x, hook: x)
    assert_close(*found, atol=1e-3, rtol=0)
    assert not any(logits.allclose(trial.logits, atol=0.01) for logits in found[0])
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert (rerouted(reference, tokens, (1.0,))[0] >= trial.logits - 1e-4).all(), "rerouting masks nothing"
