"""``train_model``, and starting from a checkpoint."""

import shutil

import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl import MechiclError
from mechicl.runs.folder import RunFolder
from mechicl.runs.matching import read_matching
from mechicl.sweeps.driver import fit_to_data
from mechicl.sweeps.plan import plan
from mechicl.sweeps.store import Store
from mechicl.sweeps.studies import Study
from mechicl.training.monitor import is_built_in
from mechicl.training.trainer import Trainer

EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module")
def plain(tiny):
    return tiny()


def test_python_trains_what_the_command_trains_whatever_torch_s_mode(smoke_run, tmp_path):
    with torch.inference_mode():
        model = mechicl.train_model(tmp_path / "run", preset="smoke", device="cpu")
    assert_close(model.state_dict(), mechicl.load(smoke_run).state_dict(), **EXACT)
    with pytest.raises(MechiclError, match=r"never overwritten.*resume=True"):
        mechicl.train_model(tmp_path / "run", preset="smoke")
    with pytest.raises(MechiclError, match="has steps=40, and cannot resume with 50"):
        mechicl.train_model(tmp_path / "run", preset="smoke", steps=50, resume=True)


def test_own_evaluations_see_each_row_s_weights_and_cannot_disturb_training(tiny, plain):
    def vandal(model):
        model.W_U.data.zero_()
        torch.set_grad_enabled(False)
        return {"nan": float("nan"), "step": model.steps_trained}

    model = tiny(eval_every=2, snapshots=2, evaluations={"vandal": vandal, "norm": lambda model: model.W_U.norm()})
    assert_close(model.state_dict(), plain.state_dict(), **EXACT)
    for row in RunFolder.find(model.cfg.model_name).read_metrics():
        assert row.pop("norm") == mechicl.load(model.cfg.model_name, step=row["step"]).W_U.norm().item()
        assert (row.pop("vandal_nan"), row.pop("vandal_step")) == (None, row["step"]) and all(map(is_built_in, row))


def test_an_evaluation_that_fails_costs_no_training(tiny, plain, tmp_path):
    with pytest.raises(MechiclError, match="return one number"):
        tiny(tmp_path, eval_every=3, evaluations={"table": lambda model: model.W_U})
    assert mechicl.load(tmp_path).steps_trained == 3
    resumed = tiny(tmp_path, eval_every=3, resume=True, evaluations={"table": lambda model: model.steps_trained})
    assert_close(resumed.state_dict(), plain.state_dict(), **EXACT)
    assert [row["table"] for row in RunFolder(tmp_path).read_metrics()] == [3, 4]


def test_resuming_needs_no_source_and_a_function_keeps_its_named_clamps(tiny, tmp_path):
    tiny(tmp_path / "source", clamp="previous-token")
    settings = {"preset": "smoke", "init_from": tmp_path / "source", "steps": 2, "eval_episodes": 4}
    settings["clamp"] = {"blocks.1.attn.hook_z": lambda z, hook: z}
    tiny(tmp_path / "run", **settings, max_minutes=1e-9)
    shutil.rmtree(tmp_path / "source")
    model = tiny(tmp_path / "run", **settings, resume=True)
    assert (model.steps_trained, model.config.clamp) == (6, "previous-token")


def test_a_sweep_refuses_a_source_that_has_changed(tiny, plain, tmp_path):
    mechicl.save(plain, tmp_path / "source")
    runs = plan("grid", Study("", [{}]), "smoke", {"init_from": str(tmp_path / "source")}, {}, 1)
    store = Store(tmp_path)
    assert fit_to_data(runs, store) == fit_to_data(runs, store)
    shutil.rmtree(tmp_path / "source")
    mechicl.save(tiny(seed=1), tmp_path / "source")
    with pytest.raises(MechiclError, match="has changed since"):
        fit_to_data(runs, store)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{}, {"joint": True}, {"architecture": "rnn"}], ids=str)
def test_a_run_starts_from_a_checkpoint_s_weights_and_settings_and_outlives_it(tiny, tmp_path, recipe):
    source = tiny(tmp_path / "source", **recipe)
    alone = tiny(init_from=tmp_path / "source", alpha=0, steps=2)
    assert_close(mechicl.load(alone.cfg.model_name, step=0).state_dict(), source.state_dict(), **EXACT)
    assert alone.config == source.config.override({"alpha": 0, "steps": 2, "init_from": tmp_path / "source"})
    tiny(tmp_path / "cut", init_from=tmp_path / "source", alpha=0, steps=2, max_minutes=1e-9)
    shutil.rmtree(tmp_path / "source")
    resumed = mechicl.train_model(tmp_path / "cut", resume=True, device="cpu")
    assert_close(resumed.state_dict(), alone.state_dict(), **EXACT)
    assert resumed.steps_trained == 6


def test_a_longer_run_sees_new_episodes_and_a_snapshot_of_step_0_repeats_the_run(tiny, plain):
    def first_draw(model):
        trainer = Trainer(*read_matching(folder := RunFolder.find(model.cfg.model_name)), torch.device("cpu"))
        trainer.restore(folder.state_file)
        return trainer.draw(0).tokens

    assert not first_draw(tiny(init_from=plain.cfg.model_name)).equal(first_draw(plain))
    assert_close(tiny(init_from=plain.cfg.model_name, init_step=0).state_dict(), plain.state_dict(), **EXACT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 6}, "has --heads 3"),
        ({"classes": 13}, "16 outputs, and this data needs 17"),
        ({"init_step": 1}, "0, 4"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tiny, plain, tmp_path, settings, message):
    with pytest.raises(MechiclError, match=message):
        tiny(tmp_path / "run", init_from=plain.cfg.model_name, **settings)
    assert not list(tmp_path.iterdir())
