"""The forecast, the repair and the history as a user calls them."""

import json
from dataclasses import replace

import pytest
import torch
from mechicl.studies.forecast.copy_vectors import mean_field

import mechicl
from mechicl.runs.checkpoint import Checkpoint
from mechicl.studies.forecast.accuracy import forecast, margins
from mechicl.studies.forecast.check import measure_labels
from mechicl.studies.history.exposure import count_exposure
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.unembedding import folded_unembedding


@pytest.fixture
def paper():
    with torch.no_grad():
        yield mechicl.load("omniglot-paper-28")


def test_the_forecast_follows_edits_to_each_table(paper):
    labels = torch.arange(12_500, 12_516)
    before = forecast(Reference(paper, 0), labels)
    paper.W_U[:, labels[:4]] *= 0.6
    paper.W_E[labels[4:8]] = paper.W_E[labels[4:8] - 100]
    paper.b_U[labels[8:12]] += 4
    reference = Reference(paper, 0)
    after = forecast(reference, labels)
    change = (after - before).view(4, 4).mean(dim=1)
    assert max(change[:2]) < -0.4 and change[2] > 0.1 and change[3].abs() < 0.08
    assert (after - measure_labels(reference, labels, 128)).abs().mean() < 0.06


def test_trying_only_the_likeliest_rivals_finds_the_best(paper):
    codes = mean_field(Reference(paper, 0))
    weights, biases = folded_unembedding(paper)
    labels = torch.tensor([0, 6000, 11_800, 12_700, 12_799])
    rows = torch.arange(64)
    logits = torch.layer_norm(codes.streams(paper.W_E[labels], rows), (64,)) @ weights.T + biases
    own = labels[:, None, None].expand(-1, 64, 1)
    plain = logits.gather(2, own)[..., 0] - logits.scatter(2, own, -torch.inf).amax(dim=2)
    missed = margins(codes, (weights, biases), labels, rows) - plain
    assert missed.min() > -1e-3 and missed.mean() < 0.15


def test_the_forecast_runs_a_few_hundred_episodes_and_ignores_weight_processing(model):
    seen = []
    hook = model.embed.register_forward_hook(lambda _, tokens, __: seen.append(tokens[0]))
    found = mechicl.forecast_selection(model)
    hook.remove()
    episodes = torch.cat(seen).unique(dim=0)
    assert len(episodes) <= 512 and set(episodes[:, 1::2].flatten().tolist()) <= set(range(16, 48))
    assert found.shape == (model.cfg.d_vocab,) and not found.requires_grad and 0 <= found.min() < found.max() <= 1
    model.process_weights_()
    # Rounding can swap two episodes that are equally hard, and one of them stands for a hundredth of all.
    change = (mechicl.forecast_selection(model) - found).abs()
    assert change.max() < 0.02 and change.median() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"mlp_width": 0, "layers": 1}, {"labels_per_class": 2, "pairs": 2}])
def test_every_analysis_takes_any_shape(tiny, settings):
    model = tiny(snapshots=2, **settings)
    check = mechicl.check_forecast(model, 8, 4)
    history = mechicl.trace_training(model.cfg.model_name, 4)
    assert len(set(check.ranks)) == 8 and check.forecast_error <= 1 and len(mechicl.plot(check).axes) == 2
    assert [each.step for each in history.snapshots] == [2, 4] and history.exposure is None
    assert mechicl.repair_model(model, spared=2).W_U.isfinite().all()
    for finding in mechicl.explain_failure(model, 4).findings:
        *parts, total = (part.value for part in finding.shortfall.values())
        assert sum(parts) == pytest.approx(total, abs=1e-3)


def test_what_does_not_apply_is_refused_plainly(tiny, model, unchecked):
    hooked = tiny()
    hooked.add_perma_hook("blocks.1.attn.hook_z", lambda z, hook: 9 * z)
    for call, message in [
        (lambda: mechicl.forecast_selection(hooked), "A hook changes"),
        (lambda: mechicl.repair_model(hooked, spared=2), "A hook changes"),
        (lambda: mechicl.forecast_selection(tiny(clamp="copy")), "copy clamp"),
        (lambda: mechicl.forecast_selection(tiny(architecture="lstm")), "lstm|LSTM"),
        (lambda: mechicl.check_forecast(model, 3), "from 8 to"),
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


def test_the_forecast_is_refused_where_its_mean_field_fails():
    """It would give 0.001 for labels whose accuracy is 0.8."""
    with pytest.raises(mechicl.MechiclError, match=r"would be wrong for omniglot-paper-12l.*measure_accuracy"):
        mechicl.forecast_selection(mechicl.load("omniglot-paper-12l"))


def test_so_is_its_check(call, smoke_run, monkeypatch):
    monkeypatch.setattr("mechicl.studies.forecast.fidelity.missed_gain", lambda reference: 3.0)
    status, out, err = call("explain", "--checkpoint", smoke_run, "--forecast")
    assert (status, out) == (2, "") and "3.0 times as far" in err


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
