"""Models that are not shaped like GPT-2, and hooks that change their gradients."""

import pytest
import torch
from tiny_models import build, build_anew, prompts
from torch.testing import assert_close

import probes

GEMMA = "norms after sublayers, soft cap"


def test_a_layer_whose_output_norm_gives_zero_neither_copies_nor_composes():
    lm = build_anew(GEMMA)
    before = probes.copying_scores(lm, relative_to="head").values
    weight = lm.blocks[0].ln1_post.weight.data
    weight.copy_(-2 - weight)
    assert_close(probes.copying_scores(lm, relative_to="head").values, before * torch.tensor([[-1], [1]]))
    weight.fill_(-1)
    assert probes.copying_scores(lm).values[0].eq(0).all() and probes.copying_scores(lm).values[1].ne(0).all()
    assert probes.composition_scores(lm, "k").values[:4, 4:].eq(0).all()


def test_a_window_leaves_fewer_candidates():
    previous = torch.zeros(5, 5, dtype=torch.bool)
    previous[4, 3] = True
    chance = probes.attention_scores(build("local window"), prompts()[0], previous).select(measure="chance")
    assert_close(chance.values, torch.tensor([[1 / 5], [1 / 3]]).expand(2, 4))


def test_attention_that_runs_both_ways_has_later_candidates():
    lm = build("two-way, post-LN")
    tokens = prompts()[0]
    following = torch.eye(5, dtype=torch.bool).roll(1, 1).triu()
    result = probes.attention_scores(lm, tokens, following)
    pattern = probes.record(lm, tokens, "blocks.1.attn.hook_pattern")[1]["blocks.1.attn.hook_pattern"]
    assert_close(result.select(measure="attention", layer=1).values, pattern.diagonal(1, 2, 3).mean(dim=(0, 2)))
    assert_close(result.select(measure="chance").values, torch.full((2, 4), 0.2))


def test_it_does_not_see_padding_on_the_right():
    lm = build("two-way, post-LN")
    tokens = prompts()[0]
    padded = probes.last_logits(lm, tokens, attention_mask=(torch.arange(5) < 3).expand(4, 5))
    assert_close(padded, probes.last_logits(lm, tokens[:, :3]))


def test_neurons_are_counted_from_the_weights():
    lm = build("flat MLPs")
    clean, _, answers = prompts()
    assert lm.cfg.d_mlp != 48 and probes.ablate(lm, clean, answers, "L1N47").values.isfinite()
    with pytest.raises(probes.ProbeError, match="neurons 0 to 47"):
        probes.ablate(lm, clean, answers, "L1N48")


@pytest.mark.parametrize(("name", "feature"), [("gated heads", "a gate"), ("two-way, post-LN", "post-LN")])
def test_a_refusal_names_the_feature(name, feature):
    with pytest.raises(probes.ProbeError, match=feature):
        probes.attribute_edges(build(name), *prompts())


@pytest.mark.parametrize("site", ["q", "k"])
def test_compatibility_mode_leaves_queries_and_keys_as_they_were(site):
    lm = build_anew("gated, grouped and RMS")
    before = probes.patch_activations(lm, *prompts(), site).values
    lm.enable_compatibility_mode(disable_warnings=True)
    assert_close(probes.patch_activations(lm, *prompts(), site).values, before, atol=1e-4, rtol=0)


def scores(model, arguments, **options):
    return probes.attribute_edges(model, *arguments, steps=0, **options)


@pytest.mark.parametrize("bridge", [False, True])
@pytest.mark.parametrize(
    ("point", "into", "factor"),
    [
        ("blocks.0.hook_resid_post", "L0H1.k", 0.0),
        ("blocks.1.hook_resid_pre", "L0MLP", 0.5),
        ("blocks.0.hook_attn_out", "L0H1.v", 0.5),
        ("blocks.1.attn.hook_q", "L1H1.q", 0.0),
        ("blocks.1.attn.hook_z", "L1H1.k", 2.0),
    ],
)
def test_a_backward_hook_scales_the_scores_of_the_edges_behind_it(model, unrelated, bridge, point, into, factor):
    lm, arguments = (build_anew("gated, grouped and RMS"), prompts()) if bridge else (model, unrelated)
    before = scores(lm, arguments).select(destination=into).values
    lm.add_hook(point, lambda gradient, hook: factor * gradient, dir="bwd")
    assert before.nan_to_num().abs().max() > 1e-4
    assert_close(
        scores(lm, arguments).select(destination=into).values, factor * before, atol=2e-5, rtol=1e-3, equal_nan=True
    )


def test_a_backward_hook_on_the_last_stream_is_called_and_changes_nothing(model, unrelated):
    before = scores(model, unrelated).values
    shapes = []
    model.add_hook("blocks.2.hook_resid_post", lambda gradient, hook: shapes.append(gradient.shape), dir="bwd")
    assert_close(scores(model, unrelated, method="plain").values, before, atol=1e-4, rtol=0, equal_nan=True)
    assert shapes == [(5, 17, 64)]
