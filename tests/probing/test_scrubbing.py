import induction
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from induction import INDUCTION, PREVIOUS
from tiny_models import ARCHITECTURES, build, prompts
from torch.testing import assert_close

import mechicl
import probes
from mechicl.task.donors import KEYS
from probes.core.donors import draw_donors

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
CLEAN, CORRUPT, ANSWERS = prompts()
TWINS = torch.tensor([5, 5, 9, 9])
PARTNER = [1, 0, 3, 2]


@pytest.fixture(scope="module")
def planted():
    model = induction.build()
    return model, mechicl.sample_donors(model, "icl", 256, label_ranks=(1, 2))


@pytest.mark.parametrize(
    ("claims", "true"),
    [
        ({PREVIOUS: "previous class"}, True),
        ({PREVIOUS: "previous class", f"{INDUCTION}.k": "previous class", f"{INDUCTION}.v": "label"}, True),
        ({f"{INDUCTION}.q": "query class", INDUCTION: "answer"}, True),
        ({PREVIOUS: "label"}, False),
        ({f"{INDUCTION}.v": "previous class"}, False),
        ({PREVIOUS: "label", f"{INDUCTION}.k": "previous class"}, False),
    ],
)
def test_the_planted_hypothesis_holds_and_a_false_one_fails(planted, claims, true):
    model, episodes = planted
    hypothesis = {name: mechicl.donor_keys(episodes, key) for name, key in claims.items()}
    baselines = probes.scrub(model, episodes.tokens, episodes.answers, hypothesis).baselines
    assert baselines["recovered_low"] > 0.95 if true else baselines["recovered_high"] < 0.4


@pytest.mark.parametrize("key", ["previous class", "label", "class", "answer"])
def test_keys_with_the_position_pair_only_its_tokens_and_leave_out_those_without_a_donor(planted, key):
    model, episodes = planted
    episodes = episodes[:6]
    plain = mechicl.donor_keys(episodes, key)
    placed = mechicl.donor_keys(episodes, key, same_position=True)
    has_donor = ((plain[:, None] == plain).sum(dim=1) > 1) & (plain >= 0)
    assert (placed >= 0).equal(has_donor)
    columns = has_donor.nonzero()[:, 1]
    alike = (plain[has_donor][:, None] == plain[has_donor]) & (columns[:, None] == columns)
    assert (placed[has_donor][:, None] == placed[has_donor]).equal(alike)
    assert probes.scrub(model, episodes.tokens, episodes.answers, {PREVIOUS: placed}).values.isfinite().all()


def test_an_empty_name_and_a_repeated_one_are_told_apart(planted):
    model, episodes = planted
    keys = mechicl.donor_keys(episodes, "label")
    with pytest.raises(probes.ProbeError, match="is empty, so"):
        probes.scrub(model, episodes.tokens, episodes.answers, {(): keys})
    with pytest.raises(probes.ProbeError, match=r"'L1H5'\) repeats"):
        probes.scrub(model, episodes.tokens, episodes.answers, {PREVIOUS: keys, (PREVIOUS, "L1H5"): keys})


def test_a_test_that_could_not_fail_recovers_no_share(planted):
    model, episodes = planted
    arguments = model, episodes.tokens, episodes.answers, {"L1H0.q": mechicl.donor_keys(episodes, "class")}
    assert probes.scrub(*arguments).baselines["recovered"].isnan()
    with pytest.raises(probes.NoGap, match="intact and control"):
        probes.scrub(*arguments, normalize=True)


@pytest.mark.parametrize("method", ["fast", "plain"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_twins_trade_the_activations_of_their_scrubbed_runs(name, method):
    """The key is swapped for one head alone, also where another head shares it."""
    lm = build(name)
    first = "blocks.0.attn.hook_z", lambda z: torch.where(torch.arange(4)[:, None] == 1, z[PARTNER], z)
    swapped = probes.record(lm, CLEAN, "blocks.1.attn.hook_z", [first, ("blocks.1.attn.hook_k", lambda k: k[PARTNER])])
    second = (
        "blocks.1.attn.hook_z",
        lambda z: swapped[1]["blocks.1.attn.hook_z"].where(torch.arange(4)[:, None] == 2, z),
    )
    logits = probes.last_logits(lm, CLEAN, [first, second])
    hypothesis = {"L1H2.k": TWINS, "L0H1": TWINS}
    result = probes.scrub(lm, CLEAN, ANSWERS, hypothesis, method=method, batch_size=3, keep_episodes=True)
    assert_close(result.select(run="scrubbed").per_episode, -logits.gather(1, ANSWERS).diff()[:, 0], **CLOSE)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_fast_scrubbing_is_the_plain_one(name):
    mask = (torch.arange(5) >= torch.tensor([0, 0, 2, 2])[:, None]).long()
    by_position = (torch.arange(20).view(4, 5) % 3) - (torch.arange(5) == 2).long() * 3
    hypothesis = {("L0H0.q", "L1H1.v", "L1N3"): by_position, "L0MLP": TWINS, "L1H0.v": TWINS, "embedding": by_position}
    options = {"attention_mask": mask, "metric": "kl", "at": [3, 4], "keep_episodes": True}
    answers = ANSWERS[:, None].expand(-1, 5, -1)
    fast, plain = (
        probes.scrub(build(name), CLEAN, answers, hypothesis, method=m, **options) for m in ("fast", "plain")
    )
    assert plain.values[1:].min() > 0.01
    assert_close(fast.per_episode, plain.per_episode, **CLOSE)


@pytest.mark.parametrize("part", "qkv")
@torch.no_grad()
def test_ablating_one_head_s_input_leaves_the_head_that_shares_it(part):
    lm = build("gated, grouped and RMS")
    site = f"blocks.1.attn.hook_{part}"
    z = "blocks.1.attn.hook_z"
    other = probes.record(lm, CORRUPT, site)[1][site]
    changed = probes.record(lm, CLEAN, z, [(site, lambda _: other)])[1][z]
    logits = probes.last_logits(lm, CLEAN, [(z, lambda old: changed.where(torch.arange(4)[:, None] == 1, old))])
    found = probes.ablate(lm, CLEAN, ANSWERS, f"L1H1.{part}", mode="resample", reference_tokens=CORRUPT)
    assert (found.values - found.baselines["intact"]).abs() > 0.002
    assert_close(found.values, -logits.gather(1, ANSWERS).diff().mean(), **CLOSE)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=12))
def test_donors_are_all_of_the_group_s_members_in_other_episodes(members):
    groups, episodes = torch.tensor(members).T
    generator = torch.Generator().manual_seed(0)
    draws = torch.stack([draw_donors(groups, episodes, generator) for _ in range(120)], dim=1)
    for (group, episode), drawn in zip(members, draws.tolist(), strict=True):
        allowed = {at for at, (key, home) in enumerate(members) if key == group and home != episode}
        assert set(drawn) == (allowed or {-1})


@pytest.mark.parametrize("kind", ["icl", "bursty", "flipped", "label_only"])
def test_sampled_donors_serve_every_usual_key(model, kind):
    episodes = mechicl.sample_donors(model, kind, 6, **{"label_ranks": (1, 60)} if kind == "icl" else {})
    hypothesis = {f"L0H{head}": mechicl.donor_keys(episodes, key) for head, key in enumerate(KEYS)}
    assert probes.scrub(model, episodes.tokens, episodes.labels[:, -1], hypothesis, metric="log_prob").episodes == 6
    assert episodes.labels[:3, -1].equal(episodes.labels[3:, -1]) == (kind != "icl")


@pytest.mark.parametrize(
    ("hypothesis", "cause"),
    [
        ({"L0H1": torch.tensor([5, 5, 9, 7])}, "L0H1 has no donor for the key 9, nor for 1 more: only episode 2"),
        ({"L0H1": torch.arange(4)[:, None].expand(4, 5)}, "no donor for the key 0"),
        ({"L0H1": -TWINS}, "nothing would be scrubbed"),
        ({"L0H1": TWINS.float()}, "give integers"),
        ({"L0H1": TWINS, ("L0H1", "L0H2"): TWINS}, "repeats an activation"),
        ({"L0H1.o": TWINS}, "names no component"),
        ({}, "dictionary of keys"),
    ],
)
def test_a_refusal_names_the_cause(hypothesis, cause):
    with pytest.raises(probes.ProbeError, match=cause):
        probes.scrub(build("classic"), CLEAN, ANSWERS, hypothesis)
