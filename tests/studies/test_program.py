"""The program, and the shared contexts that it and the forecast are measured on."""

import json

import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl.seeds import stream
from mechicl.studies.program.equations import LabelTerms
from mechicl.studies.program.examples import label_pairs
from mechicl.studies.program.fitting import Fit
from mechicl.studies.shared.scoring import score_episodes
from mechicl.studies.shared.shared_context import Contexts, three_logits


@pytest.fixture(scope="module")
def trained():
    return mechicl.load("omniglot-zipf-2l")


@pytest.fixture(scope="module")
def fit(trained):
    with torch.no_grad():
        return Fit.of(trained, 3000, 0)


@pytest.fixture(scope="module")
def unseen(trained):
    labels = label_pairs(trained.sampler.layout, 512, stream(1))
    return mechicl.sample_episodes(trained, "icl", 512, seed=1).relabelled(labels)


def test_queries_that_share_a_context_get_the_logits_of_whole_episodes():
    model = mechicl.load("omniglot-zipf-2l")
    sampler = model.sampler
    contexts = Contexts.draw(sampler, range(100), 8, [0, 1] * 3, stream(0))
    labels = label_pairs(sampler.layout, 8, stream(0))
    shared = three_logits(model, contexts, labels, "")
    # Any hook makes it run whole episodes.
    model.add_perma_hook("hook_embed", lambda x, hook: x)
    assert_close(shared, three_logits(model, contexts, labels, ""), atol=1e-3, rtol=0)
    images = torch.cat([contexts.images, contexts.queries], dim=1)
    assert all(len(set(row)) == 14 for row in images.tolist())
    same_class = sampler.classes_of(contexts.images) == sampler.classes_of(contexts.queries[:, 1:2])
    assert torch.equal(same_class, contexts.sides == 1)


def test_it_foretells_the_model_s_mistakes_on_unseen_characters(trained, fit, unseen):
    scored = score_episodes(trained, unseen)
    answers = scored.answer.masked_fill(scored.outside, -1)
    predicted = fit.program().predict(unseen.tokens)
    assert (predicted == answers).float().mean() > scored.full.mean() + 0.05
    assert (predicted[scored.outside] == -1).float().mean() > 0.4


def test_without_the_match_it_cannot(fit, unseen):
    program = fit.without("match", effort=0.1)
    assert not program.terms(unseen.tokens)["match"].any() and fit.program().terms(unseen.tokens)["match"].all()


@torch.no_grad()
def test_the_finished_program_is_the_one_that_was_fitted(fit):
    """It has the whitening folded in, and takes a label for each pair where the fit takes two."""
    batch = fit.examples[torch.arange(16)]
    images, queries = (fit.images[torch.searchsorted(fit.tokens, each)] for each in (batch.images, batch.queries))
    shows = torch.nn.functional.one_hot(batch.sides).bool()
    logits = fit.equations(images, queries, shows, LabelTerms.of(fit.rows(batch.labels))).logits[:, 0]
    context = torch.stack([batch.images, batch.labels.gather(1, batch.sides)], dim=2).flatten(1)
    terms = fit.program().terms(torch.cat([context, batch.queries[:, :1]], dim=1))
    assert_close(terms["logit"], logits.gather(1, batch.sides), atol=1e-2, rtol=0)
    assert_close(terms["outside"], logits[:, 2], atol=1e-2, rtol=0)


def test_it_runs_no_block_and_takes_any_labels(trained, fit):
    tokens = mechicl.sample_episodes(trained, "bursty", 16).tokens
    with trained.hooks([("blocks.0.hook_resid_pre", lambda x, hook: pytest.fail("a block ran"))]):
        predicted = fit.program().predict(tokens)
    assert ((predicted[:, None] == tokens[:, 1::2]).any(dim=1) | (predicted == -1)).all()
    assert fit.program().predict(tokens[3]).tolist() == [predicted[3]]
    assert "memory[l]" in str(fit.program())


def test_a_seed_gives_one_program_and_leaves_the_model_alone(model):
    state = torch.get_rng_state()
    with torch.inference_mode():
        first = mechicl.fit_program(model, 64)
    assert torch.equal(first.table, mechicl.fit_program(model, 64).table) and torch.equal(state, torch.get_rng_state())
    assert not torch.equal(first.table, mechicl.fit_program(model, 64, seed=1).table)
    assert all(weight.grad is None for weight in model.parameters())


def test_what_it_cannot_take_is_refused(trained, fit, unseen, tiny, unchecked):
    program = fit.program()
    for call, message in [
        (lambda: program.predict(unseen), "batch.tokens"),
        (lambda: program.predict(unseen.tokens[:, :9]), "17 tokens"),
        (lambda: program.predict(unseen.tokens.roll(1, dims=1)), "in turn"),
        (lambda: mechicl.fit_program(trained, 3), "from 64"),
        (lambda: mechicl.fit_program(tiny(architecture="lstm")), "lstm|LSTM"),
    ]:
        with pytest.raises(mechicl.MechiclError, match=message):
            call()


@pytest.mark.slow
def test_the_command_reports_each_term_and_band(call, smoke_run):
    found = json.loads(call("explain", "--checkpoint", smoke_run, "--episodes", 8, "--program", "--json")[1])
    assert "memory" in found["without"] and found["bands"][-1]["exposure"] == 0 and all(found["tables"].values())
