"""Input in any usual form is read as meant, and input that has no value is refused."""

import numpy as np
import pytest
import torch
from tiny_models import build, build_anew, prompts
from torch.testing import assert_close

import probes

CLEAN, CORRUPT, ANSWERS = prompts()
STREAM = "blocks.0.hook_resid_post"
DIRECTION = torch.linspace(-3, 3, 32)
EVERYWHERE = ANSWERS[:, None].expand(-1, 5, -1)
pytestmark = pytest.mark.usefixtures("unchecked")


@pytest.fixture
def lm():
    return build("classic")


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda x: np.array(x, dtype=float)])
@pytest.mark.parametrize("mask", [[0, 0, 0, 1, 1], [[0, 0, 0, 1, 1]] * 4, [False, False, False, True, True]])
def test_zeros_and_ones_are_a_mask(lm, form, mask):
    def steered(chosen):
        return probes.steer(lm, CLEAN, EVERYWHERE, STREAM, DIRECTION, [1], positions=chosen, at=chosen).values

    assert_close(steered(form(mask)), steered([3, 4]))


@pytest.mark.parametrize("chosen", [[0, 1, 1], [3, 3, 4, 2], np.array([[0, 1, 2, 3, 4]] * 4), [True, False]])
def test_what_is_neither_a_mask_nor_positions_is_refused(lm, chosen):
    with pytest.raises(probes.ProbeError, match="mask"):
        probes.ablate(lm, CLEAN, ANSWERS, "L0H0", positions=chosen)


def test_a_mask_of_layers_or_of_read_outs_is_refused(lm):
    with pytest.raises(probes.ProbeError, match="look like a mask"):
        probes.patch_activations(lm, CLEAN, CORRUPT, ANSWERS, layers=[False, True])
    with pytest.raises(probes.ProbeError, match="give their numbers"):
        probes.linear_readouts(lm, CLEAN, torch.arange(4) % 2, positions=[0, 0, 0, 1, 1])


def test_directions_act_where_the_metric_is_taken(lm):
    for probe, arguments in (
        (probes.steer, (CLEAN, EVERYWHERE, STREAM, DIRECTION, [1])),
        (probes.patch_subspace, (CLEAN, CORRUPT, EVERYWHERE, STREAM, torch.eye(32)[:, :8])),
    ):
        default, there, last = (
            probe(lm, *arguments, at=[2], **where).values for where in ({}, {"positions": 2}, {"positions": -1})
        )
        assert_close(default, there)
        assert (default - last).abs().max() > 0.01


def test_the_final_norm_s_hooks_see_every_position(model, unrelated):
    def without_first(x):
        return x * (torch.arange(x.shape[1]) > 0)[:, None]

    name = "ln_final.hook_normalized"
    logits, cache = probes.record(model, unrelated[0], name, [(name, without_first)])
    assert cache[name].shape == (5, 17, 64)
    assert_close(logits, model(unrelated[0])[:, -1])


def test_banned_tokens_add_nothing_to_a_divergence():
    lm = build_anew("classic")
    edit = ("blocks.0.attn.hook_z", lambda z: z * (torch.arange(4) != 1)[:, None])
    clean, ablated = (probes.last_logits(lm, CLEAN, edits)[:, :38].log_softmax(dim=1) for edits in ([], [edit]))
    lm.add_hook("unembed.hook_out", lambda x, hook: x.masked_fill(torch.arange(40) >= 38, -torch.inf))
    found = probes.ablate(lm, CLEAN, ANSWERS, "L0H1", mode="zero", metric="kl").values
    assert_close(found, (clean.exp() * (clean - ablated)).sum(dim=1).mean())
    assert probes.patch_activations(lm, CLEAN, CORRUPT, ANSWERS, metric="kl").values.isfinite().all()
    assert probes.attribute_edges(lm, CLEAN, CORRUPT, ANSWERS, metric="kl").values.nansum().abs() > 0
    with pytest.raises(probes.ProbeError, match="ban no answer"):
        probes.ablate(lm, CLEAN, torch.full((4,), 39), "L0H1", metric="log_prob")


@pytest.mark.parametrize(
    "call",
    [
        lambda lm: probes.ablate(lm, CLEAN, ANSWERS, "L0H0", metric="accuracy"),
        lambda lm: probes.patch_activations(lm, CLEAN, CORRUPT, ANSWERS, "z", metric="two_choice"),
        lambda lm: probes.attribute_logits(lm, CLEAN, ANSWERS),
        lambda lm: probes.attention_scores(lm, CLEAN, torch.eye(5, dtype=torch.bool)),
        lambda lm: probes.linear_readouts(lm, CLEAN, torch.arange(4) % 2),
        lambda lm: probes.composition_scores(lm, "k"),
        probes.copying_scores,
    ],
)
def test_a_weight_of_nan_is_named(call):
    lm = build_anew("gated, grouped and RMS")
    lm.blocks[0].attn.v.original_component.weight.data[0, 0] = torch.nan
    with pytest.raises(probes.ProbeError, match="NaN"):
        call(lm)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda lm: probes.logit_lens(lm, CLEAN + 39, ANSWERS), "tokens 0 to 39"),
        (lambda lm: probes.last_logits(lm, -CLEAN), "tokens 0 to 39"),
        (lambda lm: probes.patch_paths(lm, CLEAN, CORRUPT + 39, ANSWERS), "tokens 0 to 39"),
        (lambda lm: probes.logit_lens(lm, CLEAN.repeat(1, 205), ANSWERS), "1,025 tokens"),
        (lambda lm: probes.steer(lm, CLEAN, ANSWERS, STREAM, DIRECTION, generator=3), "manual_seed"),
        (lambda lm: probes.ablation_curve(lm, CLEAN, ANSWERS, ["L0H0"], generator=3), "manual_seed"),
        (lambda lm: probes.linear_readouts(lm, CLEAN, ANSWERS[:, 0], generator=3), "manual_seed"),
        (lambda lm: probes.steer(lm, CLEAN, ANSWERS, STREAM, DIRECTION, random_controls=10**9), "to 1,000"),
        (lambda lm: probes.ablation_curve(lm, CLEAN, ANSWERS, ["L0H0"], random_groups=10**9), "to 1,000"),
        (lambda lm: probes.logit_lens(lm.original_model, CLEAN, ANSWERS), "load_model"),
    ],
)
def test_a_refusal_names_the_cause(lm, call, cause):
    with pytest.raises(probes.ProbeError, match=cause):
        call(lm)


def test_padding_may_have_any_id(lm):
    mask = (torch.arange(5) >= torch.arange(4)[:, None]).long()
    found = probes.last_logits(lm, CLEAN.where(mask.bool(), -100), attention_mask=mask)
    assert_close(found[3], probes.last_logits(lm, CLEAN[3:, 3:])[0], atol=1e-5, rtol=0)


def test_a_probe_of_one_s_own_gets_padding_and_intervals(lm):
    def norms(batch):
        _, cache = probes.record(lm, batch, STREAM)
        return cache[STREAM][:, -1].norm(dim=-1)

    mask = (torch.arange(5) >= torch.tensor([2, 0, 2, 1])[:, None]).long()
    result = probes.average(probes.Prompts(lm, CLEAN, mask), norms, "norm", keep_episodes=True)
    rows = [row[real][None] for row, real in zip(CLEAN, mask.bool(), strict=True)]
    alone = torch.stack([lm.run_with_cache(row)[1][STREAM][0, -1].norm() for row in rows])
    assert_close((result.per_episode, (result.low, result.high)), (alone, probes.student_interval(alone)))
    with pytest.raises(probes.ProbeError, match=r"shape \[2, 4\]"):
        probes.average(probes.Prompts(lm, CLEAN), norms, "norm", {"layer": [0, 1]})
