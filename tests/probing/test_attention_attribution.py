import induction
import pytest
import torch
from tiny_models import bridge, build, prompts, unwrapped
from torch.testing import assert_close

import mechicl
import probes

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
CLEAN = prompts()[0]
SPLIT = [
    "classic",
    "parallel and rotary",
    "gated, grouped and RMS",
    "norms on queries and keys",
    "experts",
    "gated heads",
    "flat MLPs",
    "scaled outputs",
    "Gemma 3",
]


def test_the_planted_head_matches_the_query_s_embedding_with_what_the_previous_token_head_wrote():
    model = induction.build()
    episodes = mechicl.sample_episodes(model, "icl", 16)
    labels = torch.arange(17) % 2 == 1
    right = episodes.tokens == episodes.answers[:, :1]
    result = probes.attribute_attention(model, episodes.tokens, induction.INDUCTION, key=right, against=labels & ~right)
    planted = result.select(query_source="embedding", key_source=induction.PREVIOUS).values
    assert planted > 3 and planted / result.values.abs().sum() > 0.95
    assert result.baselines["attention"] > 0.98
    result = probes.attribute_attention(model, episodes.tokens, induction.PREVIOUS, query=5, key=4, against=0)
    assert result.select(query_source="position", key_source="position").values / result.values.abs().sum() > 0.95


@pytest.mark.parametrize("name", SPLIT)
@torch.no_grad()
def test_the_parts_sum_to_the_model_s_own_scores(name):
    lm = bridge(unwrapped("gemma3_text", num_key_value_heads=2, head_dim=8)) if name == "Gemma 3" else build(name)
    queries, keys, others = torch.tensor([[4, 3, 4, 2], [1, 3, 0, 1], [3, 0, 2, 2]])
    result = probes.attribute_attention(lm, CLEAN, "L1H3", queries, keys, against=others, keep_episodes=True)
    logs = probes.record(lm, CLEAN, "blocks.1.attn.hook_pattern")[1]["blocks.1.attn.hook_pattern"][:, 3].log()
    expected = logs[range(4), queries, keys] - logs[range(4), queries, others]
    assert_close(result.per_episode.sum(dim=(1, 2)), expected, **CLOSE)
    assert ("position" in result.axes["key_source"]) == (name in ("classic", "flat MLPs"))


@torch.no_grad()
def test_capped_scores_are_split_before_their_cap():
    lm = bridge(unwrapped("gemma2", num_key_value_heads=2, head_dim=8, attn_logit_softcapping=0.1))
    scores = [probes.attribute_attention(lm, CLEAN[0], "L1H3", key=key).values.sum() for key in range(5)]
    pattern = probes.record(lm, CLEAN[:1], "blocks.1.attn.hook_pattern")[1]["blocks.1.attn.hook_pattern"]
    assert torch.stack(scores).abs().max() > 0.1
    assert_close((0.1 * (torch.stack(scores) / 0.1).tanh()).softmax(dim=0), pattern[0, 3, -1], **CLOSE)


@pytest.mark.parametrize("name", SPLIT[:3])
@torch.no_grad()
def test_a_source_s_part_is_what_the_score_loses_without_it_at_a_fixed_scale(name):
    lm = build(name)
    block = lm.blocks[1]
    hooks = "blocks.0.attn.hook_z", "blocks.1.hook_resid_pre", "blocks.1.attn.hook_attn_scores"
    z, stream, scores = map(probes.record(lm, CLEAN, hooks)[1].get, hooks)
    part = z[:, :, 2] @ lm.W_O[0, 2]
    spread = (lambda x: x.std(dim=-1)) if name != SPLIT[2] else (lambda x: x.norm(dim=-1))
    normed = (block.ln1(1e3 * part) - block.ln1(0 * part)) * (spread(part) / spread(stream))[..., None]
    edit = "blocks.1.attn.hook_k", lambda k: k - torch.einsum("npm,hmd->nphd", normed, block.attn.W_K)
    without = probes.record(lm, CLEAN, hooks[2], [edit])[1][hooks[2]]
    result = probes.attribute_attention(lm, CLEAN, "L1H3", key=1, by="key", keep_episodes=True)
    assert_close(result.select(key_source="L0H2").per_episode, (scores - without)[:, 3, -1, 1], **CLOSE)
    assert_close(result.baselines["total"], scores[:, 3, -1, 1].mean(), **CLOSE)


def test_groups_sum_their_sources(model, unrelated):
    def attributed(**options):
        return probes.attribute_attention(model, unrelated[0], "L2H1", key=3, by="query", **options)

    each = dict(zip(attributed().axes["query_source"], attributed().values, strict=True))
    layers = attributed(groups="layer")
    assert layers.axes["query_source"] == ["embedding", "position", "L0 heads", "L0MLP", "L1 heads", "L1MLP", "biases"]
    assert_close(layers.values[4], sum(each[f"L1H{head}"] for head in range(8)))
    named = attributed(groups={"mine": ["L0H1", "L1MLP"], "input": "embedding"})
    assert named.axes["query_source"] == ["mine", "input", "rest"]
    assert_close(named.values[0], each["L0H1"] + each["L1MLP"])
    assert_close(named.values.sum(), named.baselines["total"])


def test_zeros_and_ones_are_a_mask_unless_they_could_be_each_episode_s_key():
    lm = build("classic")
    as_mask, as_position = (probes.attribute_attention(lm, CLEAN, "L1H0", key=key) for key in ([0, 0, 1, 0, 0], 2))
    assert_close(as_mask.values, as_position.values)
    with pytest.raises(probes.ProbeError, match="could be a mask"):
        probes.attribute_attention(lm, CLEAN[:, :4], "L1H0", key=[0, 0, 1, 0])


def test_a_padded_episode_is_as_alone():
    lm = build("gated, grouped and RMS")
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [1, 1, 1, 1, 0], [0, 1, 1, 1, 1]])
    padded = probes.attribute_attention(lm, CLEAN, "L1H2", key=-2, attention_mask=mask, keep_episodes=True)
    for row, real in enumerate(mask.bool()):
        assert_close(padded.per_episode[row], probes.attribute_attention(lm, CLEAN[row, real], "L1H2", key=-2).values)


@pytest.mark.parametrize(
    "name",
    [
        "ALiBi, norm on embeddings",
        "two-way, post-LN",
        "no norm before sublayers",
    ],
)
def test_scores_that_are_no_such_sum_are_refused(name):
    with pytest.raises(probes.ProbeError):
        probes.attribute_attention(build(name), CLEAN, "L1H1", key=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": None}, "give key="),
        ({"query": 2, "key": 3}, "cannot see position 3"),
        ({"key": 5}, "positions 0 to 4"),
        ({"key": [0, 1]}, "each of the 4 episodes"),
        ({"head": "L1MLP"}, "not one head"),
        ({"query": torch.ones(5, dtype=torch.bool)}, "several positions"),
        ({"groups": {"late": ["L1H0"]}}, "no source of this head"),
        ({"groups": {"a": "L0H0", "b": "L0H0"}}, "two groups"),
    ],
)
def test_a_refusal_names_the_cause(options, cause):
    with pytest.raises(probes.ProbeError, match=cause):
        probes.attribute_attention(build("classic"), CLEAN, **{"head": "L1H1", "key": 1} | options)
