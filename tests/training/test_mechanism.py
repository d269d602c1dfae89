"""What training records of the circuit, against the probes on the hooked model."""

import pytest
import torch

import mechicl
from mechicl.task.patterns import pattern_score
from mechicl.training.fast.transformer import FastTransformer
from mechicl.training.mechanism import best_head, logit_parts


@pytest.fixture(scope="module")
def trained():
    return mechicl.load("omniglot-zipf-2l")


def traced(model, episodes):
    with torch.no_grad():
        fast = FastTransformer(model.state_dict(), model.cfg.n_layers, model.cfg.n_ctx)
        return fast.trace(model.token_vectors(episodes.tokens[:, ::2]), episodes.labels)


@pytest.mark.parametrize("pattern", ["previous-token", "induction"])
def test_pattern_scores_are_the_probes(trained, pattern):
    episodes = mechicl.sample_episodes(trained, "icl", 64, label_ranks=(800, 1200))
    reference = mechicl.head_scores(trained, episodes, pattern).select(measure="score").values
    assert reference.max() > 0.2
    scores = pattern_score(traced(trained, episodes).patterns, episodes, pattern)
    torch.testing.assert_close(scores.mean(dim=0), reference.float(), atol=1e-5, rtol=0)


@torch.no_grad()
def test_logit_parts_are_transformer_lens_attributions(trained):
    episodes = mechicl.sample_episodes(trained, "bursty", 16)
    logits, cache = trained.run_with_cache(episodes.tokens)
    right = episodes.labels[:, -1]
    last = logits[:, -1]
    direction = trained.tokens_to_residual_directions(right) - trained.W_U.mean(dim=1) * trained.ln_final.w
    mlps = sum(cache["mlp_out", layer] for layer in range(2))[None, :, -1]
    heads = cache.stack_head_results(pos_slice=-1).sum(dim=0, keepdim=True)
    parts = (cache.apply_ln_to_stack(torch.cat([heads, mlps]), layer=-1, pos_slice=-1) * direction).sum(dim=-1).T
    whole = last.gather(1, right[:, None]) - last.mean(dim=1, keepdim=True)
    ours = logit_parts(trained.state_dict(), traced(trained, episodes), episodes)
    torch.testing.assert_close(ours, torch.cat([parts, whole], dim=1), atol=1e-3, rtol=0)


def test_the_best_head_is_found_and_scored_on_different_episodes():
    scores = torch.zeros(4, 1, 2)
    scores[::2, 0, 0] = 1.0
    scores[1::2, 0, 0] = 0.25
    scores[1::2, 0, 1] = 9.0
    assert best_head(scores) == 0.25
