"""In any ordinary state of PyTorch, a probe gives the right value or an error that names the fix."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechicl
import probes
from mechicl import Episodes, MechiclError

PROBES = {
    "patch": lambda model, a, b, answers: probes.patch_activations(model, a, b, answers, "z", metric="log_prob"),
    "paths": probes.patch_paths,
    "edges": lambda model, a, b, answers: probes.attribute_edges(model, a, b, answers, steps=1),
    "circuit": lambda model, a, b, answers: probes.find_circuit(model, a[:1], b[:1], answers[:1], trials=1).scores,
    "ablate": lambda model, a, b, answers: probes.ablate(model, a, answers, "L1H0"),
    "logits": lambda model, a, b, answers: probes.attribute_logits(model, a, answers),
    "lens": lambda model, a, b, answers: probes.logit_lens(model, a, answers),
    "tokens": lambda model, a, b, answers: probes.attribute_tokens(model, a, answers, steps=2),
    "attention": lambda model, a, b, answers: probes.attention_scores(model, a, torch.eye(17, dtype=torch.bool)),
    "copying": lambda model, a, b, answers: probes.copying_scores(model, answers[:, 0]),
}
MODES = [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]


@pytest.fixture(scope="module")
def trained():
    return mechicl.load("omniglot-zipf-2l")


@pytest.fixture(scope="module")
def arguments(trained):
    # Labels up to 255 fit into a byte.
    return mechicl.sample_pairs(trained, "swap-labels", 2, label_ranks=(12_600, 12_700)).arguments


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBES)
@settings(max_examples=4)
@given(st.permutations(MODES), st.sampled_from([torch.uint8, torch.int16, torch.int32]))
def test_no_mode_or_integer_type_changes_a_value(trained, arguments, name, modes, dtype):
    expected = PROBES[name](trained, *arguments)
    with modes[0](), modes[1](), modes[2]():
        found = PROBES[name](trained, arguments[0].int(), arguments[1].clone(), arguments[2].to(dtype))
    assert_close(found.values, expected.values, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_the_value_or_names_the_fix(trained, arguments, dtype):
    half = mechicl.load("omniglot-zipf-2l").to(dtype)
    worked = set()
    for name, probe in PROBES.items():
        try:
            found = probe(half, *arguments)
        except probes.ProbeError as error:
            assert "model.float()" in str(error)
        else:
            assert_close(found.values, probe(trained, *arguments).values, atol=0.3, rtol=0.02)
            worked.add(name)
            assert len(found.to_frame())
    assert worked == {"patch", "ablate", "attention"}
    with pytest.raises(MechiclError, match=r"model\.float\(\)"):
        mechicl.explain_failure(half)
    context = [(torch.rand(40, 40), name) for name in "ab" * 4]
    assert sum(mechicl.make_episode(half, context, context[0][0]).probabilities.values()) > 0


def test_a_model_loaded_in_inference_mode_takes_gradients(smoke_run):
    with torch.inference_mode():
        model = mechicl.load(smoke_run, data="glyphs")
        batch = mechicl.sample_episodes(model, "icl", 1)
        result = mechicl.attribute_pixels(model, model.pixels(batch.tokens), batch.labels, batch.answers, steps=2)
    assert result.values.any()


def test_small_integers_are_ids_and_not_a_mask(trained):
    labels = torch.tensor([3, 200])
    assert trained.tokens_to_residual_directions(labels.byte()).equal(trained.tokens_to_residual_directions(labels))
    assert trained(labels.byte()).equal(trained(labels))


def test_one_episode_of_a_batch(trained):
    batch = mechicl.sample_episodes(trained, "icl", 3)
    one = batch[1]
    kept = batch[1:2]
    assert one.tokens.equal(batch.tokens[1]) and one.answers.equal(batch.answers[1]) and len(one) == 1
    assert len(list(batch)) == 3
    for probe in (
        lambda each: mechicl.head_scores(trained, each, "induction"),
        lambda each: probes.attribute_logits(trained, each.tokens, each.answers),
        lambda each: probes.attribute_logits(trained, each.tokens, each.labels[..., -1]),
    ):
        assert probe(one).values.equal(probe(kept).values)


def test_head_scores_of_shorter_episodes(trained):
    batch = mechicl.sample_episodes(trained, "icl", 1)
    short = Episodes(batch.tokens[:, 6:], batch.classes[:, 3:], batch.labels[:, 3:])
    pattern = trained.run_with_cache(short.tokens)[1]["pattern", 1][0, :, -1, 1::2]
    expected = pattern[:, short.classes[0, :-1] == short.classes[0, -1]].sum(dim=1)
    assert_close(mechicl.head_scores(trained, short, "induction").select(measure="attention", layer=1).values, expected)
    with pytest.raises(MechiclError, match="cut tokens, classes and labels alike"):
        mechicl.head_scores(trained, Episodes(batch.tokens[:, 1:], batch.classes, batch.labels), "induction")
