"""Tied output weights, a loss and an on_step of one's own, and errors in any function that a run is given."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mechicl
from mechicl.runs.checkpoint import Checkpoint
from mechicl.runs.folder import RunFolder

Z = "blocks.1.attn.hook_z"


def same(model, other):
    assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def usual_loss(logits, batch):
    return F.cross_entropy(logits, batch.labels[:, -1])


def test_tied_weights_are_one_parameter_that_gets_both_gradients(tiny, call):
    seen = []
    model = tiny(tie_output=True, on_step=lambda step, p: seen.append(p["W_E"].grad.clone()), steps=1)
    tiny(on_step=lambda step, p: seen.append(p["W_E"].grad + p["W_U"].grad.T), steps=1)
    assert_close(*seen)
    start = mechicl.load(model.cfg.model_name, step=0)
    assert model.W_U.equal(model.W_E.T) and not model.W_E.equal(start.W_E)
    assert call("export", "--checkpoint", model.cfg.model_name, "--episodes", 2, "--out", "export")[0] == 0
    further = tiny(init_from=model.cfg.model_name, steps=2)
    assert further.W_U.equal(further.W_E.T) and not further.W_E.equal(model.W_E)


def test_freezing_either_name_freezes_the_tied_weights_and_untied_ones_cannot_be_tied(tiny):
    model = tiny(tie_output=True, freeze="W_U")
    assert model.W_E.equal(mechicl.load(model.cfg.model_name, step=0).W_E)
    with pytest.raises(mechicl.MechiclError, match="--no-tie-output"):
        tiny(init_from=tiny().cfg.model_name, tie_output=True)


def test_the_usual_loss_as_a_callback_trains_the_usual_model_and_another_does_not(tiny):
    same(tiny(loss=usual_loss), tiny())
    pushed = tiny(loss=lambda logits, batch: -logits[:, 3].mean())
    assert pushed.b_U.nonzero().flatten().tolist() == [3] and pushed.b_U[3] > 0


def test_on_step_edits_the_live_weights_after_each_update(tiny):
    steps = []

    def on_step(step, parameters):
        steps.append(step)
        parameters["b_U"].zero_()
        parameters["blocks.1.attn.W_Q"][0] = 0

    model = tiny(on_step=on_step)
    assert steps == [1, 2, 3, 4] and not model.b_U.any() and not model.W_Q[1, 0].any() and model.W_Q[1, 1].all()


def test_resets_draw_new_label_weights_until_their_share_of_the_run_is_over(tiny):
    seen = []
    tiny(steps=8, reset_labels_every=2, on_step=lambda step, p: seen.append((p["W_E"].clone(), p["W_U"].T.clone())))
    jumps = [step for step in range(2, 9) if (seen[step - 1][0] - seen[step - 2][0]).abs().mean() > 0.1]
    assert jumps == [2, 4] and seen[3][0].equal(seen[3][1]) and not seen[4][0].equal(seen[4][1])


def flaky(function, fails_at, error):
    """Raises an error at one call, and does nothing else then."""
    calls = []

    def called(*arguments, **named):
        calls.append(None)
        if len(calls) == fails_at:
            raise error
        return function(*arguments, **named)

    return called


FUNCTIONS = {
    "loss": usual_loss,
    "on_step": lambda step, parameters: parameters["W_U"].mul_(0.9),
    "clamp": lambda z, hook: 0.5 * z,
    "episodes": lambda step, sample: sample("bursty", 8),
    "evaluations": lambda model: model.W_U.norm(),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fails_at", "saved", "error"),
    [
        ("loss", 3, 2, KeyboardInterrupt),
        ("on_step", 4, 4, SystemExit),
        ("clamp", 4, 2, SystemExit),
        ("clamp", 7, 4, KeyError),
        ("episodes", 3, 2, KeyError),
        ("evaluations", 1, 4, SystemExit),
    ],
)
def test_an_error_saves_the_run_and_the_mended_function_finishes_it_as_if_nothing_had_happened(
    tiny, tmp_path, capsys, name, fails_at, saved, error
):
    def given(function):
        return {name: {Z: function} if name in ("clamp", "evaluations") else function, "joint": True}

    with pytest.raises(error) as raised:
        tiny(tmp_path / "cut", **given(flaky(FUNCTIONS[name], fails_at, error)))
    assert f"saved at step {saved}" in (raised.value.__notes__[0] if error is KeyError else capsys.readouterr().err)
    assert mechicl.load(tmp_path / "cut", clamps=False).steps_trained == saved
    mended = tiny(tmp_path / "cut", resume=True, **given(FUNCTIONS[name]))
    same(mended, tiny(tmp_path / "whole", **given(FUNCTIONS[name])))
    cut, whole = (
        [row | {"seconds": 0} for row in RunFolder(tmp_path / run).read_metrics()] for run in ("cut", "whole")
    )
    assert json.dumps(cut) == json.dumps(whole)


def test_a_run_does_not_resume_without_its_functions_or_under_another_clamp(tiny, tmp_path, call):
    def scaled(factor):
        return {Z: lambda z, hook: factor * z}

    tiny(tmp_path / "run", max_minutes=1e-9, loss=usual_loss, clamp=scaled(0.5))
    for given, message in [({"clamp": scaled(0.5)}, "trains with loss="), ({"clamp": scaled(0.6)}, "other values")]:
        with pytest.raises(mechicl.MechiclError, match=message):
            tiny(tmp_path / "run", resume=True, **given)
    assert call("train", "--resume", "run")[0] == 2
    # As the last release recorded its callbacks.
    stored = json.loads((file := tmp_path / "run" / "config.json").read_text())
    stored["functions"]["callbacks"] = {"loss": "0123456789ab"}
    file.write_text(json.dumps(stored))
    assert tiny(tmp_path / "run", resume=True, clamp=scaled(0.5), loss=usual_loss).steps_trained == 4


def test_a_run_with_a_function_as_its_clamp_is_never_taken_for_one_without(tiny, call):
    run = tiny(clamp={Z: FUNCTIONS["clamp"]}, steps=1).cfg.model_name
    evaluate = "evaluate", "--checkpoint", run, "--episodes", 2
    train = "train", "--init-from", run
    sweep = "sweep", "--grid", "alpha=1", "--init-from", run
    for arguments, fix in [(evaluate, "--no-clamps"), (train, "--clamp none"), (sweep, "--clamp none")]:
        status, _, err = call(*arguments)
        assert status == 2 and Z in err and fix in err
    assert call(*evaluate, "--no-clamps")[0] == 0
    for clamp in ("none", {Z: FUNCTIONS["clamp"]}):
        assert tiny(init_from=run, clamp=clamp).steps_trained == 2


def test_a_source_of_episodes_trains_as_a_plain_loop_over_them_does(tiny):
    batches = {}

    def source(step, sample):
        batches[step] = mechicl.Episodes.join([sample("bursty", 5), sample("icl_trained", 3, label_ranks=(1, 4))])
        return batches[step]

    found = tiny(episodes=source, schedule="constant", warmup_steps=2, adam_epsilon=1e-3)
    assert not Checkpoint.read(found.cfg.model_name, None).can_redraw
    assert list(batches) == [1, 2, 3, 4] and not batches[1].tokens.equal(batches[2].tokens)
    model = mechicl.load(found.cfg.model_name, step=0)
    optimizer = torch.optim.Adam([p for name, p in model.named_parameters() if "encoder" not in name], eps=1e-3)
    for step, batch in batches.items():
        optimizer.param_groups[0]["lr"] = found.config.learning_rate * min(1, step / 2)
        optimizer.zero_grad()
        usual_loss(model(batch.tokens)[:, -1], batch).backward()
        optimizer.step()
    assert_close(found.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def spoilt(batch, part):
    return replace(batch, **{part: getattr(batch, part) + 1})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": lambda logits: logits.sum()}, r"function of \(logits, batch\)"),
        ({"loss": lambda logits, batch: logits.sum(dim=1)}, "one number"),
        ({"loss": lambda logits, batch: logits.detach().sum()}, "without a gradient"),
        ({"loss": lambda logits, batch: logits.sum() * torch.nan}, "loss= gave nan"),
        ({"on_step": 3}, r"function of \(step, parameters\)"),
        ({"on_step": lambda step, p: p.update(W_E=p["W_E"] * 2)}, "in place"),
        ({"on_step": lambda step, p: {"W_E": p["W_E"] * 2}}, "returned new tensors"),
        ({"on_step": lambda step, p: p["W_U"] / 2}, "returned new tensors"),
        ({"episodes": lambda step: None}, r"function of \(step, sample\)"),
        ({"episodes": lambda step, sample: sample("bursty", 8).tokens}, "return Episodes"),
        ({"episodes": lambda step, sample: sample("bursty", 7)}, "return 8 episodes"),
        ({"episodes": lambda step, sample: spoilt(sample("bursty", 8), "labels")}, "not those in its tokens"),
        ({"episodes": lambda step, sample: spoilt(sample("bursty", 8), "classes")}, "not of their classes"),
        ({"episodes": FUNCTIONS["episodes"], "p_bursty": 1}, "leave one of them out"),
        ({"on_step": lambda step, p: p["W_E"].fill_(torch.nan)}, "check that your on_step"),
        ({"clamp": {Z: lambda z: z}}, r"function of \(activation, hook\)"),
        ({"clamp": {Z: lambda z, hook: z / 0}}, f"clamp on {Z} gave NaN"),
        ({"clamp": {Z: lambda z, hook: z + (0 * z).sqrt()}}, "check that your clamps"),
    ],
)
def test_a_faulty_function_is_named(tiny, given, message, unchecked):
    with pytest.raises(mechicl.MechiclError, match=message):
        tiny(**given)


def test_a_clamp_may_return_float64(tiny):
    same(tiny(clamp={Z: lambda z, hook: z.double()}), tiny(clamp={Z: lambda z, hook: z}))


@pytest.mark.parametrize("tied", [False, True])
def test_an_edit_that_fails_halfway_is_made_once(tiny, tmp_path, tied):
    failures = [3]

    def halve(step, parameters):
        parameters["W_U"].data = parameters["W_U"].data / 2
        parameters["b_U"].add_(1)
        if step in failures:
            failures.clear()
            raise OSError("the log is full")

    with pytest.raises(Exception, match="the log is full"):
        tiny(tmp_path, on_step=halve, tie_output=tied)
    resumed = tiny(tmp_path, resume=True, on_step=halve, tie_output=tied)
    whole = tiny(on_step=halve, tie_output=tied)
    plain = tiny(tie_output=tied)
    assert resumed.W_U.equal(whole.W_U) and resumed.b_U.equal(whole.b_U)
    assert (whole.W_U.norm() / plain.W_U.norm()).item() == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.parametrize("new", [lambda p: {"W_U": p["W_E"].T}, lambda p: p["W_E"].detach().numpy() * 2])
def test_weights_that_are_returned_in_any_form_are_refused(tiny, new):
    with pytest.raises(mechicl.MechiclError, match="returned new tensors"):
        tiny(on_step=lambda step, parameters: new(parameters))
