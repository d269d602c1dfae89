from functools import partial

import pytest
import torch
from tiny_models import build, build_anew, prompts
from torch.testing import assert_close
from transformer_lens.tools.analysis.interchange import SubspaceInterchange, run_with_intervention

import probes

STREAM = "blocks.1.hook_resid_pre"
HOOKS = [STREAM, *(f"blocks.{hook}" for hook in ("0.hook_resid_mid", "2.hook_resid_post", "1.hook_attn_out"))]
HOOKS += [f"blocks.{hook}" for hook in ("0.hook_mlp_out", "1.attn.hook_z", "2.mlp.hook_post")]
close = partial(assert_close, atol=2e-4, rtol=1e-4)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def difference(logits, answers):
    return -logits.gather(1, answers).diff()[:, 0]


@pytest.mark.parametrize("positions", [-1, [3, 8], None])
@pytest.mark.parametrize("hook", [*HOOKS, "blocks.1.attn.hook_q", "hook_embed"])
@torch.no_grad()
def test_both_probes_give_what_a_hook_written_by_hand_gives(model, unrelated, hook, positions):
    clean, corrupt, answers = unrelated
    source = probes.record(model, clean, hook)[1][hook]
    shape = source.shape[2:]
    at = slice(None) if positions is None else torch.tensor(positions).view(-1)
    direction = randn(*shape)
    basis = torch.linalg.qr(randn(shape.numel(), 3))[0]

    def by_hand(tokens, change):
        def edit(x, hook):
            x = x.clone()
            x[:, at] += change(x)[:, at]
            return x

        return difference(model.run_with_hooks(tokens, fwd_hooks=[(hook, edit)])[:, -1], answers)

    steered = torch.stack([by_hand(clean, lambda x, s=s: s * direction.expand_as(x)) for s in (-1, 0, 2)], dim=1)
    patched = by_hand(corrupt, lambda x: ((source - x).flatten(2) @ basis @ basis.T).view_as(x))
    for method in ("plain", "fast" if hook in HOOKS else "auto"):
        options = {"method": method, "keep_episodes": True, "batch_size": 3}
        found = probes.steer(model, clean, answers, hook, direction, [-1, 0, 2], positions, **options)
        close(found.per_episode[:, 0], steered)
        close(found.baselines["intact"], steered[:, 1].mean())
        close(probes.patch_subspace(model, *unrelated, hook, basis, positions, **options).per_episode[:, 0], patched)


def test_a_subspace_is_its_span_and_agrees_with_transformer_lens(model, unrelated):
    clean, corrupt, answers = unrelated
    basis = torch.linalg.qr(randn(model.cfg.d_model, 4))[0]
    last = torch.full((5,), 16)
    source = probes.record(model, clean, STREAM)[1][STREAM][:, -1]
    step = SubspaceInterchange(basis)
    theirs = run_with_intervention(model, STREAM, step, corrupt, source, model.query_logits, positions=last)
    skewed = basis @ randn(4, 6) * torch.logspace(-4, 4, 6)
    found = probes.patch_subspace(model, *unrelated, STREAM, {"orthonormal": basis, "skewed": skewed})
    assert found.axes == {"subspace": ["orthonormal", "skewed"]}
    close(found.values, difference(theirs, answers).mean().expand(2))


def test_a_control_moves_each_activation_just_as_far_but_elsewhere(model, unrelated):
    clean, corrupt, answers = unrelated
    seen = []
    direction = 3 * randn(model.cfg.d_model)
    with model.blocks[1].ln1.register_forward_pre_hook(lambda _, given: seen.append(given[0][:, -1].clone())):
        for tokens, probe in (
            (clean, partial(probes.steer, model, clean, answers, STREAM, direction, [2])),
            (corrupt, partial(probes.patch_subspace, model, *unrelated, STREAM, randn(model.cfg.d_model, 3))),
        ):
            result = probe(random_controls=2, method="plain")
            model(tokens)
            own, *controls = (each - seen[-1] for each in seen[-4:-1])
            assert next(iter(result.axes.values())) == [0, "random"]
            for control in controls:
                close(control.norm(dim=1), own.norm(dim=1))
                assert torch.cosine_similarity(control, own).abs().max() < 0.9


def test_several_directions_each_have_their_control_and_any_metric(model, unrelated):
    clean, _, answers = unrelated
    steer = partial(probes.steer, model, clean, answers, STREAM, metric=lambda logits, _: logits.amax(dim=1))
    first, second = randn(2, model.cfg.d_model)
    both = steer({"a": first, "b": 0 * second}, random_controls=2)
    assert both.axes == {"direction": ["a", "b", "random a", "random b"], "strength": [0, 1, 2]}
    close(both.values[0], steer(torch.stack([first, second])).values[0])
    close(both.values[[1, 3]], both.baselines["intact"].expand(2, 3))
    assert (both.low < both.high).all() and both.plot().axes


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_padded_prompt_is_steered_at_its_own_end(side):
    lm = build("local window")
    clean, _, answers = prompts()
    steer = partial(probes.steer, lm, answers=answers, hook=STREAM, direction=randn(32))
    padding = (2, 0) if side == "left" else (0, 2)
    tokens, mask = (torch.nn.functional.pad(x, padding) for x in (clean, torch.ones_like(clean)))
    close(steer(tokens, attention_mask=mask).values, steer(clean).values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hook": "resid_pre"}, "no hook"),
        ({"hook": "blocks.0.attn.hook_pattern"}, "vector for each position"),
        ({"direction": torch.ones(5)}, "does not fit"),
        ({"direction": torch.full((64,), torch.nan)}, "NaN"),
        ({"direction": [1.0, 2.0]}, "tensor of floats"),
        ({"direction": {}}, "tensor of floats"),
        ({"strengths": []}, "strengths"),
        ({"strengths": [float("inf")]}, "strengths"),
        ({"positions": slice(1, None, 2)}, "names no positions"),
        ({"random_controls": -1}, "random_controls"),
        ({"hook": "hook_embed", "method": "fast"}, "hooks only"),
    ],
)
def test_bad_steering_is_refused_by_its_cause(model, unrelated, unchecked, change, message):
    given = {"hook": STREAM, "direction": torch.ones(model.cfg.d_model)} | change
    with pytest.raises(probes.ProbeError, match=message):
        probes.steer(model, unrelated[0], unrelated[2], **given)


def test_a_bad_basis_is_refused(model, unrelated):
    for basis, message in ((torch.zeros(model.cfg.d_model, 2), "all zero"), (torch.ones(2, model.cfg.d_model), "fit")):
        with pytest.raises(probes.ProbeError, match=message):
            probes.patch_subspace(model, *unrelated, STREAM, basis)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_hook_that_feeds_one_branch_is_right_from_the_weights_and_refused_through_the_hooks():
    lm = build_anew("classic")
    answers = prompts()[2]
    palindromes = torch.tensor([[3, 7, 9, 7, 3]])
    steer = partial(probes.steer, lm, palindromes, answers[:1], direction=randn(32))
    close(steer("blocks.0.hook_resid_mid").values, steer("blocks.0.hook_attn_out", method="plain").values)
    with pytest.raises(probes.ProbeError, match="does not replace"):
        steer("blocks.0.hook_resid_mid", method="plain")
    lm.add_hook("hook_embed", lambda x, hook: x)
    with pytest.raises(probes.ProbeError, match="does not replace"):
        steer("blocks.0.hook_resid_mid")
