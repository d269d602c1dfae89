"""The forecast, the repair and the history as a user calls them."""

import json
from dataclasses import replace

import pytest
import torch

import mechicl
from mechicl.runs.checkpoint import Checkpoint
from mechicl.studies.forecast.check import measure_labels
from mechicl.studies.history.exposure import count_exposure
from mechicl.studies.shared.reference import Reference


@pytest.fixture
def paper():
    with torch.no_grad():
        yield mechicl.load("omniglot-paper-28")


@pytest.mark.slow
def test_the_forecast_follows_edits_to_each_table(paper):
    labels = torch.arange(12_500, 12_516)
    before = measure_labels(paper, labels, 128, seed=1)
    paper.W_U[:, labels[:4]] *= 0.6
    paper.W_E[labels[4:8]] = paper.W_E[labels[4:8] - 100]
    paper.b_U[labels[8:12]] += 4
    after = mechicl.forecast_selection(paper)[labels]
    change = (after - before).view(4, 4).mean(dim=1)
    assert max(change[:2]) < -0.4 and change[2] > 0.1 and change[3].abs() < 0.08
    assert (after - measure_labels(paper, labels, 128, seed=1)).abs().mean() < 0.06


@torch.no_grad()
def test_a_label_that_must_win_is_forecast_to(model):
    model.b_U[7] += 100
    found = mechicl.forecast_selection(model)
    assert found.shape == (model.cfg.d_vocab,) and found[7] > 0.95 and found.topk(2).values[1] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"mlp_width": 0, "layers": 1}, {"labels_per_class": 2, "pairs": 2}])
def test_every_analysis_takes_any_shape(tiny, settings):
    model = tiny(snapshots=2, **settings)
    check = mechicl.check_forecast(model, 8, 4)
    history = mechicl.trace_training(model.cfg.model_name, 4)
    assert len(set(check.ranks)) == 8 and check.forecast_error <= 1 and len(mechicl.plot(check).axes) == 2
    assert [each.step for each in history.snapshots] == [2, 4] and history.exposure is None
    assert mechicl.check_program(model, 4, contexts=64).program.table.isfinite().all()
    assert mechicl.repair_model(model, spared=2).W_U.isfinite().all()
    for finding in mechicl.explain_failure(model, 4).findings:
        *parts, total = (part.value for part in finding.shortfall.values())
        assert sum(parts) == pytest.approx(total, abs=1e-3)


def test_what_does_not_apply_is_refused_plainly(tiny, model, unchecked):
    hooked = tiny()
    hooked.add_perma_hook("blocks.1.attn.hook_z", lambda z, hook: 9 * z)
    for call, message in [
        (lambda: mechicl.repair_model(hooked, spared=2), "A hook changes"),
        (lambda: mechicl.forecast_selection(tiny(clamp="copy")), "copy clamp"),
        (lambda: mechicl.forecast_selection(tiny(architecture="lstm")), "lstm|LSTM"),
        (lambda: mechicl.check_forecast(model, 3), "from 8 to"),
        (lambda: mechicl.check_forecast(model, label_ranks=(5, 5)), "two ranks or more"),
        (lambda: mechicl.check_forecast(model, label_ranks=(5, 500)), "out of range"),
        (lambda: mechicl.repair_model(model, spared=64), "from 0 to 63"),
    ]:
        with pytest.raises(mechicl.MechiclError, match=message):
            call()


@pytest.mark.slow
def test_the_repair_is_saved_as_a_checkpoint_that_differs_only_in_its_output_layer(call, paper):
    flags = "--checkpoint", "omniglot-paper-28", "--episodes", 64, "--seed", 10, "--save", "mended", "--json"
    status, out, _ = call("repair", *flags)
    found = json.loads(out)
    mended = mechicl.load("mended")
    changed = {name for name, value in mended.state_dict().items() if not value.equal(paper.state_dict()[name])}
    assert status == 0 and changed == {"unembed.W_U", "unembed.b_U"}
    points = {
        (point["repair"], point["setting"]): (point["icl"]["value"], point["iwl"]["value"]) for point in found["points"]
    }
    icl, iwl = points["rewrite", found["spared"]]
    icl_before, iwl_before = points["none", None]
    assert icl - icl_before > 0.8 * (found["two_choice"] - icl_before) and iwl > iwl_before - 0.05
    assert all(theirs[0] < icl - 0.05 or theirs[1] < iwl - 0.05 for key, theirs in points.items() if key[0] == "bonus")
    rare = mechicl.sample_episodes(mended, "icl", 128, seed=20, label_ranks=(12_701, 12_800))
    assert (mended.query_logits(rare.tokens).argmax(dim=1) == rare.labels[:, -1]).float().mean() > 0.65
    status, _, err = call("repair", *flags)
    assert status == 2 and "never overwritten" in err


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "key"), [("--forecast", "measured"), ("--training", "gradients")])
def test_explain_s_other_modes(call, smoke_run, flag, key):
    found = json.loads(call("explain", "--checkpoint", smoke_run, "--episodes", 8, flag, "--json")[1])
    assert found[key] and all(found["tables"].values())


def test_episodes_that_the_run_never_saw_get_no_worth(paper):
    """A run on a GPU drew other episodes than its seed gives on a CPU, as a run of another seed did."""
    reference = Reference(paper, 0)
    stored = Checkpoint.read("omniglot-paper-28", None)
    other = replace(stored, config=replace(stored.config, seed=7), notes=stored.notes | {"step": 1000})
    found = count_exposure(reference, other)
    assert (found.worth, found.by_count) == ({}, {}) and found.explained == pytest.approx(found.control, abs=0.01)


def test_a_repair_that_cannot_be_saved_keeps_its_measurements(call, monkeypatch):
    monkeypatch.setattr("mechicl.studies.repair.study.choose_spared", lambda reference: None)
    status, out, err = call("repair", "--checkpoint", "omniglot-zipf-2l", "--episodes", 2, "--save", "mended", "--json")
    assert status == 2 and "--spared" in err and json.loads(out)["points"][-1]["repair"] == "mask"
