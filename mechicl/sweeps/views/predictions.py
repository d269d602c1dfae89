"""How the predictions of a study fared."""

import pandas as pd

from mechicl.sweeps.plan import as_value
from mechicl.sweeps.predictions import NAMED_CONDITIONS, PREDICTIONS, Prediction, Settings
from mechicl.sweeps.tables import Tables
from mechicl.text import Table


def matching(runs: pd.DataFrame, condition: Settings) -> pd.Series:
    """Which rows have these settings."""
    wanted = pd.Series({name: as_value(name, value) for name, value in condition.items()})
    return (runs.reindex(columns=wanted.index) == wanted).all(axis=1)


def outcomes(study: Tables) -> list[tuple[Prediction, str, pd.Series]]:
    """Each prediction that has finished runs, with its condition's name and its full-output ICL seed by seed."""
    found, bands = [], study.bands[study.bands.status == "finished"]
    for each in PREDICTIONS[study.runs.study.iloc[0]]:
        runs = bands[matching(bands, each.condition)].sort_values("seed")
        if len(runs):
            runs = runs[
                runs.first_rank == (runs.first_rank.min() if each.labels == "commonest" else runs.first_rank.max())
            ]
            name = next(
                (name for name, named in NAMED_CONDITIONS.items() if named == each.condition), runs.condition.iloc[0]
            )
            found.append((each, name, runs.icl_untrained_full if each.labels == "untrained" else runs.icl_band_full))
    return found


def prediction_table(study: Tables) -> Table:
    rows = []
    for each, name, found in outcomes(study):
        measured = " / ".join(f"{value:.2f}" for value in found)
        met = f"{found.between(each.least, each.most).sum()} of {len(found)}"
        rows.append([name, each.because, each.labels, f"{each.least:g} to {each.most:g}", measured, met])
    columns = ["condition", "the reason", "labels", "predicted", "full-output ICL", "seeds as predicted"]
    return Table("The predictions are for the study's own settings. ICL is given seed by seed.", columns, rows)
