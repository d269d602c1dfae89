"""The docs' tables of memory against context. One model's are the command's own, and the others compare several."""

from mechicl import ConflictStudy
from mechicl.studies.conflict import tables
from mechicl.studies.conflict.dial import Setting
from mechicl.studies.conflict.predictions import PREDICTIONS
from study.scripts.results import Rows, read_as
from study.scripts.selection_tables import MODELS, rows_of


def _study(model: str) -> ConflictStudy:
    return read_as(ConflictStudy, f"conflict-{model}")


def conflict(table: str, model: str) -> Rows:
    return rows_of(getattr(tables, table)(_study(model)))


def conflict_predictions(*models: str) -> Rows:
    rows, studies = [["prediction", *(MODELS[model] for model in models)]], [_study(model) for model in models]
    for prediction, outcome in PREDICTIONS.items():
        rows.append([prediction, *(found + ("" if held else ", **missed**") for found, held in map(outcome, studies))])
    return rows


def dials(*models: str) -> Rows:
    """The vector's strength is the best on the row's own classes, which flatters it."""

    def cell(setting: Setting) -> str:
        return f"{setting.context} / {setting.random.value:.2f}"

    rows = [["model", "classes", "untouched", "flat bonus", "vector, best strength", "subspace of rank 8"]]
    for model in models:
        dial = _study(model).dial
        assert dial is not None
        for trial in dial.trials:
            [untouched] = (each.context.value for each in trial.steering if not each.size)
            best = max((each for each in trial.steering if each.size > 0), key=lambda each: each.context.value)
            [small] = (each for each in trial.subspaces if each.size == 8)
            cells = f"{untouched:.2f}", f"{trial.bonus.value:.2f}", cell(best), cell(small)
            rows.append([MODELS[model] if trial.found_on else "", tables.trial_name(trial), *cells])
    return rows
