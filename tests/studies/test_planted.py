"""The explanation must name a fault that was planted in a healthy band of labels, and not the other."""

import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl.studies.failure.factors import Pass, factors
from mechicl.studies.failure.findings import fails, measure_band, with_tests
from mechicl.studies.failure.interventions import choose_bonus, with_decided_lookup
from mechicl.studies.failure.study import healthiest_reference
from mechicl.studies.failure.verdict import causes
from mechicl.studies.repair.study import amplified, rerouted
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.bonus import with_bonus
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import score_episodes

RANKS = (3000, 5000)
HEALTHY = slice(12_800 - 5000, 12_800 - 2999)


@pytest.fixture
def model():
    with torch.no_grad():
        yield mechicl.load("omniglot-zipf-2l")


def finding(model):
    reference = Reference(model, seed=0)
    band = Band.at(reference.layout, RANKS)
    found = measure_band(reference, band, 128)
    return with_tests(found, reference, band, 128, bonus=1.0) if fails(found, 128) else found


def test_the_band_is_healthy_to_begin_with(model):
    assert finding(model).effects == {}


def test_shortened_output_weights_are_named(model):
    model.W_U[:, HEALTHY] *= 0.6
    found = finding(model)
    *parts, total = (part.value for part in found.shortfall.values())
    assert causes(found) == ["short output weights"]
    assert max(parts) == found.shortfall["output norm"].value and sum(parts) == pytest.approx(total, abs=1e-3)


def test_a_low_bias_is_not_blamed_on_the_output_weights(model):
    model.b_U[HEALTHY] -= 7
    found = finding(model)
    assert "short output weights" not in causes(found) and found.shortfall["bias"].value == pytest.approx(7, abs=0.5)


def test_weights_that_are_not_finite_are_refused(model):
    model.b_U[0] = -torch.inf
    for study in (mechicl.explain_failure, mechicl.fit_program, mechicl.forecast_selection):
        with pytest.raises(mechicl.MechiclError, match="b_U holds NaN or infinity"):
            study(model)


def test_a_lookup_that_was_made_to_waver_is_named(model):
    seen = {}
    forward = model.to_tokens
    model.to_tokens = lambda tokens: seen.update(tokens=tokens) or forward(tokens)

    def flatten(scores, hook):
        label = seen["tokens"][:, 1]
        return torch.where(((label >= HEALTHY.start) & (label < HEALTHY.stop)).view(-1, 1, 1, 1), 0.2 * scores, scores)

    model.add_perma_hook("blocks.1.attn.hook_attn_scores", flatten)
    found = finding(model)
    assert causes(found)[0] == "undecided lookup" and found.effects["short output weights"].removed.value < 0.25


def test_the_factors_make_up_the_leading_label_s_margin(model):
    reference = Reference(model, seed=0)
    batch = reference.bands[0].episodes(model, 32, 1)
    run = Pass.of(reference, batch.tokens)
    scored = score_episodes(model, batch)
    margin = scored.own_logits.amax(dim=1) - scored.rival_logit
    assert_close(factors(reference, run)["margin"], margin, atol=1e-3, rtol=0)
    assert scored.outside.any() and torch.equal(margin < 0, scored.outside)


def test_a_decided_lookup_follows_the_favoured_label_even_when_that_is_wrong(model):
    reference = Reference(model, seed=0)
    batch = reference.band.episodes(model, 256, 1)
    run = Pass.of(reference, batch.tokens)
    wrong = run.favoured != batch.labels[:, -1]
    answers = with_decided_lookup(reference, batch.tokens, run).argmax(dim=1)
    assert wrong.any() and not (answers == batch.labels[:, -1])[wrong].any()
    assert (answers == run.favoured).float().mean() > 0.95


def test_the_control_brings_back_four_in_five(model):
    reference = Reference(model, seed=0)
    band = reference.bands[-1]
    batch = band.episodes(model, 256, 0)
    logits = model.query_logits(batch.tokens)
    helped = with_bonus(logits, batch.tokens, choose_bonus(reference, [band]))
    before, after = ((each.argmax(dim=1, keepdim=True) != batch.answers).all(dim=1).sum() for each in (logits, helped))
    assert after / before == pytest.approx(0.2, abs=0.02)


def test_a_fault_in_the_middle_ranks_moves_the_reference(model):
    assert healthiest_reference(Reference(model, seed=0)).band.ranks == (800, 1200)
    model.W_U[:, 12_800 - 1200 : 12_800 - 799] *= 0.6
    assert healthiest_reference(Reference(model, seed=0)).band.ranks == RANKS


def test_running_the_query_alone_gives_what_the_whole_episode_gives(model):
    reference = Reference(model, seed=0)
    tokens = reference.bands[0].episodes(model, 8, 1).tokens
    intact = model.query_logits(tokens)
    alone = amplified(reference, tokens, (2.0,))
    assert (rerouted(reference, tokens, (1.0,))[0] >= intact - 1e-4).all(), "rerouting masks nothing"
    # Any hook makes it run whole.
    model.add_perma_hook("hook_embed", lambda x, hook: x)
    assert_close(alone, amplified(reference, tokens, (2.0,)), atol=1e-3, rtol=0)
    assert not alone[0].allclose(intact, atol=0.01)
