"""A metric over several positions is the mean of that metric on the prompts that end at each."""

import pytest
import torch
from tiny_models import ARCHITECTURES, VOCABULARY, build, prompts
from torch.testing import assert_close

import probes

CLEAN, CORRUPT, _ = prompts(3, 6)
CORRUPT[:, 1] = CLEAN[:, 1]
ANSWERS = torch.randint(VOCABULARY, (3, 6, 2), generator=torch.Generator().manual_seed(2))
AT = torch.tensor([[0, 1, 0, 1, 0, 0], [0, 0, 0, 1, 0, 0], [0, 1, 0, 1, 1, 0]]).bool()
CLOSE = {"atol": 2e-4, "rtol": 1e-3, "equal_nan": True}
HOOK = "blocks.1.hook_resid_pre"


def edges(lm, clean, corrupt, answers, **options):
    graph = probes.Graph.of(lm, clean.shape[-1], {"all": torch.ones(clean.shape[-1], dtype=torch.bool)})
    some = graph.exists & (torch.rand(graph.exists.shape, generator=torch.Generator().manual_seed(0)) < 0.7)
    return probes.patch_edges(lm, clean, corrupt, answers, graph, {"some": some}, normalize=False, **options)


TWO_BACKENDS = {
    "z": lambda *task, **options: probes.patch_activations(*task, "z", **options),
    "k": lambda *task, **options: probes.patch_activations(*task, "k", direction="noise", **options),
    "stream": lambda *task, **options: probes.patch_activations(*task, "resid_post", **options),
    "paths": lambda *task, **options: probes.patch_paths(*task, ["L1H1", "L1MLP"], "v", **options),
    "subspace": lambda *task, **options: probes.patch_subspace(*task, HOOK, torch.eye(32)[:, :9], None, **options),
    "steer": lambda lm, x, _, answers, **options: probes.steer(lm, x, answers, HOOK, lm.W_E[3], [9], None, **options),
    "edges": edges,
    "edge scores": lambda *task, **options: probes.attribute_edges(*task, steps=0, **options),
}
ONE_BACKEND = {
    "ablate": lambda lm, x, _, answers, **options: probes.ablate(lm, x, answers, "L0H1", mode="zero", **options),
    "lens": lambda lm, x, _, answers, **options: probes.logit_lens(lm, x, answers, **options),
    "gradients": lambda lm, x, y, answers, **options: probes.attribute_tokens(lm, x, answers, y, steps=12, **options),
}


def by_position(result):
    """Each episode's values, with room for all six positions."""
    if "position" not in result.axes:
        return result.per_episode
    if "source" in result.axes:
        return result.per_episode.nansum(dim=-1)
    values = result.per_episode
    fill = result.baselines.get("unpatched", torch.zeros(()))
    return torch.cat([values, fill.expand(*values.shape[:-1], 6 - values.shape[-1])], dim=-1)


def prefix_by_prefix(probe, lm, metric):
    def alone(row, end):
        task = CLEAN[row, : end + 1], CORRUPT[row, : end + 1], ANSWERS[row, end]
        return by_position(probe(lm, *task, metric=metric, keep_episodes=True))[0]

    ends = [row.nonzero()[:, 0].tolist() for row in AT]
    return torch.stack([torch.stack([alone(row, end) for end in each]).mean(dim=0) for row, each in enumerate(ends)])


@pytest.mark.parametrize(("turn", "name"), list(enumerate(TWO_BACKENDS | ONE_BACKEND)))
def test_the_value_is_the_mean_over_prefixes_also_under_padding(turn, name):
    probe = (TWO_BACKENDS | ONE_BACKEND)[name]
    lm = build(list(ARCHITECTURES)[turn % 3])
    metric = ("logit_diff", "kl", "log_prob", "margin")[turn % 4]
    expected = prefix_by_prefix(probe, lm, metric)
    mask = torch.arange(6) < torch.tensor([[6], [4], [6]])
    for options in ({"method": "fast"}, {"method": "plain"}) if name in TWO_BACKENDS else ({},):
        for padding in (None, mask):
            options |= {"metric": metric, "at": AT, "keep_episodes": True, "attention_mask": padding}
            assert_close(by_position(probe(lm, CLEAN, CORRUPT, ANSWERS, **options)), expected, **CLOSE)


def test_the_loss_of_a_text_is_the_model_s_own():
    lm = build("classic")
    following = CLEAN.roll(-1, dims=1).masked_fill(~AT, -100)
    losses = torch.nn.functional.cross_entropy(lm(CLEAN).mT, following, reduction="none").sum(dim=1) / AT.sum(dim=1)

    def own(logits, answers):
        return -torch.nn.functional.cross_entropy(logits, answers, reduction="none")

    for metric in ("log_prob", own):
        found = probes.ablate(lm, CLEAN, following, [], metric=metric, at=AT, keep_episodes=True)
        assert_close(found.per_episode, -losses.detach())
    one = probes.logit_lens(lm, CLEAN[2], following[2], metric="log_prob", at=AT[2])
    assert_close(one.values[-1], -losses[2].detach())


def test_inputs_that_are_not_tokens_sum_to_the_change():
    lm = build("classic")
    ends, starts = (probes.record(lm, tokens, "hook_embed")[1]["hook_embed"].detach() for tokens in (CLEAN, CORRUPT))

    def logits_of(x, rows):
        return lm.run_with_hooks(CLEAN[rows], fwd_hooks=[("hook_embed", lambda _, hook: x)])

    found = probes.attribute_inputs(lm, logits_of, ends, starts, ANSWERS, "abc", at=AT, steps=12, batch_size=2)
    expected = probes.attribute_tokens(lm, CLEAN, ANSWERS, CORRUPT, at=AT, steps=12)
    assert_close(found.values.sum(dim=2).mean(dim=0), expected.values, **CLOSE)


def test_mistakes_are_named(unchecked):
    lm = build("classic")
    for answers, at, cause in (
        (ANSWERS[:, -1], AT, "each position has its own answers"),
        (ANSWERS[..., 0], AT, "metric='log_prob'"),
        (ANSWERS, AT & (torch.arange(6) == 1), "no real token of episode 1"),
        (ANSWERS, 2 * AT.long(), "boolean mask"),
        (ANSWERS + VOCABULARY, AT, "out of range"),
    ):
        with pytest.raises(probes.ProbeError, match=cause):
            probes.ablate(lm, CLEAN, answers, "L0H0", at=at)
