"""Integrated gradients sum to the metric's change, or are refused."""

import pytest
import torch
from tiny_models import build, prompts
from torch.testing import assert_close

import probes
from benchmarks.planted import pointer_circuit, pointer_prompts


@pytest.fixture(scope="module")
def saturated():
    """Attention that switches along a short part of the path."""
    lm = pointer_circuit(redundant=True, negative=False, seed=0).model
    clean, corrupt, answers = pointer_prompts(3, 0)
    with torch.no_grad():
        ends = [-lm(tokens)[:, -1].gather(1, answers).diff().mean() for tokens in (clean, corrupt)]
    return lm, clean, corrupt, answers, ends[0] - ends[1]


def test_tokens_take_steps_until_they_sum_to_the_change(saturated):
    lm, clean, corrupt, answers, change = saturated
    found = probes.attribute_tokens(lm, clean, answers, corrupt, steps=2)
    assert_close(found.values.sum(), change, atol=0, rtol=0.05)
    assert_close(found.baselines["total"], change)
    steps = int(found.baselines["steps"])
    assert steps > 2 and found.values.equal(probes.attribute_tokens(lm, clean, answers, corrupt, steps=steps).values)


def test_edges_take_steps_until_the_embedding_s_sum_to_the_change(saturated):
    lm, clean, corrupt, answers, change = saturated
    task = lm, clean, corrupt, answers
    for scores, sign in (
        (probes.attribute_edges(*task, steps=1), 1),
        (probes.attribute_edges(*task, steps=1, corrupt_answers=answers.flip(1)), -1),
        (probes.find_circuit(*task, steps=1, trials=0).scores, 1),
    ):
        assert scores.baselines["steps"] > 1
        assert_close(scores.select(source="embed").values.nansum(), sign * change, atol=0, rtol=0.05)


def test_a_metric_that_jumps_is_refused(monkeypatch):
    monkeypatch.setattr("probes.integrated_gradients._LAST_DOUBLING", 48)
    lm = build("classic")
    inputs = torch.ones(2, 40)
    answers = prompts(2)[2]

    def attribute(logits_of):
        return probes.attribute_inputs(lm, logits_of, inputs, 0 * inputs, answers, ["episode", "input"], steps=2)

    with pytest.raises(probes.ProbeError, match="not converged in 48 steps"):
        attribute(lambda x, rows: (x + x.round()) * torch.arange(40))
    with pytest.raises(probes.ProbeError, match="has a slope"):
        attribute(lambda x, rows: x.round() * torch.arange(40))
    with pytest.raises(probes.ProbeError, match="NaN or infinite"):
        attribute(lambda x, rows: (x - 0.5).sqrt())
    with pytest.raises(probes.ProbeError, match="to 10,000"):
        probes.attribute_tokens(lm, prompts(2)[0], answers, steps=10**10)
