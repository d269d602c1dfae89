"""Today's code still gives the recorded sweeps."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mechicl.config import Config
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.sweeps.plan import plan
from mechicl.sweeps.studies import studies
from mechicl.sweeps.tables import Tables
from mechicl.training.inputs import RunInputs
from mechicl.training.trainer import Trainer

RESULTS = Path(__file__).parents[2] / "study" / "results"
TABLES = Tables.read(RESULTS)
STUDIES = studies("quick")
CPU = torch.device("cpu")
FOLDERS = {"lessons": "lessons", "lessons-12l": "lessons-12l"} | dict.fromkeys(
    ("cure", "cure-long", "cure-paper", "cure-scale", "cure-12l"), "cure"
)


def trained(config, images, steps):
    trainer = Trainer(config, images, CPU)
    while trainer.step < steps:
        trainer.advance()
    return trainer.record()


@pytest.mark.parametrize("name", STUDIES)
def test_every_planned_run_is_recorded_with_its_settings(name):
    columns = ["seed", "classes", "p_bursty", "alpha", "layers", "encoder_steps", "learning_rate", "steps"]
    runs = plan(name, STUDIES[name], "quick", {}, {}, None)
    planned = [[run.condition, *(getattr(run.config, column) for column in columns)] for run in runs]
    tables = Tables.read(RESULTS / FOLDERS[name]) if name in FOLDERS else TABLES
    recorded = tables.of(name).runs[["condition", *columns]].to_numpy().tolist()
    assert recorded == planned


@pytest.mark.slow
def test_a_recorded_run_starts_as_it_did():
    """The one study that needs no download. By step 1,000 its circuit has formed."""
    run = plan("glyphs", STUDIES["glyphs"], "quick", {}, {}, 1)[0]
    recorded = TABLES.curves[TABLES.curves.run == run.key].set_index("step")
    row = trained(run.config, RunInputs(run.config).prepare(CPU), 1000)
    assert row["loss"] == pytest.approx(recorded.loss[[500, 1000]].mean(), rel=0.05)
    assert row["induction"] == pytest.approx(recorded.induction[1000], abs=0.15)
    assert row["icl_rare_two_choice"] == pytest.approx(recorded.icl_rare_two_choice[1000], abs=0.1)


@pytest.mark.slow
def test_burstiness_trades_iwl_for_icl():
    """The study in small, on the shipped embeddings of 1,600 training classes and the held-out ones."""
    shipped = StoredImages.load(RunFolder.find("omniglot-zipf-2l").images_file)
    counts = shipped.counts[11_200:]
    images = replace(shipped, counts=counts, embeddings=shipped.embeddings[-int(counts.sum()) :])
    config = Config(layers=2, classes=1600, alpha=0.0, warmup_steps=100, learning_rate=3e-3, eval_episodes=256)
    never, always = (trained(replace(config, p_bursty=p), images, 800) for p in (0.0, 1.0))
    assert never["iwl_rare_full"] > always["iwl_rare_full"] + 0.1
    assert always["icl_middle_two_choice"] > 0.7 > 0.6 > never["icl_middle_two_choice"]
    assert always["induction"] > 0.15 > 0.05 > never["induction"]


@pytest.mark.parametrize(
    ("folder", "name", "drawn"),
    [
        ("", "ranks", {"ranks"}),
        pytest.param("", "all", STUDIES.keys() - FOLDERS.keys(), marks=pytest.mark.slow),
        pytest.param("lessons", "all", {"lessons"}, marks=pytest.mark.slow),
        ("cure", "cure", {"cure"}),
        ("cure", "cure-12l", {"cure-12l"}),
    ],
)
def test_the_figures_redraw_without_training(call, tmp_path, folder, name, drawn):
    for table in (RESULTS / folder).glob("*.csv"):
        shutil.copy(table, tmp_path)
    status, _, errors = call("sweep", name, "--plot-only", "--results", tmp_path)
    assert status == 0 and "Warning" not in errors
    assert {file.stem for file in tmp_path.glob("*.png")} == drawn
