"""When ICL appears in a run and whether it lasts, read off its curves."""

import math

import pandas as pd

from mechicl.sweeps.published import CLAMP_LOSS
from mechicl.sweeps.tables import Tables

ICL_APPEARS = 0.8
"""The two-choice accuracy from which ICL is said to have appeared."""
ICL_FADES = 0.5
"""The full-output accuracy below which it is said to have faded, once it has been higher."""


def with_dynamics(study: Tables) -> pd.DataFrame:
    """One study's runs with further columns. A step that never comes is NaN.

    ``steps_to_icl`` and ``steps_to_loss`` are the first rows at ``ICL_APPEARS`` and at ``CLAMP_LOSS``.
    ICL is under the 100 rarest labels, but for ``steps_to_middle_icl``.
    ``steps_to_fade`` is the row from which ICL stays below ``ICL_FADES``. ``peak_SCORING`` is ICL in its best row.
    """
    found = []
    for run, curve in study.curves.sort_values("step").groupby("run"):
        above = curve.icl_rare_full >= ICL_FADES
        events = {
            "steps_to_icl": curve.icl_rare_two_choice >= ICL_APPEARS,
            "steps_to_middle_icl": curve.icl_middle_two_choice >= ICL_APPEARS,
            "steps_to_loss": curve.loss <= CLAMP_LOSS,
            "steps_to_fade": curve.step > curve.step[above].max(),
        }
        row = {"run": run} | {name: curve.step[met].min() for name, met in events.items()}
        found.append(row | {"peak_two_choice": curve.icl_rare_two_choice.max(), "peak_full": curve.icl_rare_full.max()})
    columns = [
        "run",
        "steps_to_icl",
        "steps_to_middle_icl",
        "steps_to_loss",
        "steps_to_fade",
        "peak_two_choice",
        "peak_full",
    ]
    return study.runs.merge(pd.DataFrame(found, columns=columns), on="run", how="left")


def sooner(runs: pd.DataFrame, column: str, first: str, second: str) -> tuple[int, int]:
    """In how many seeds the clamp ``first`` gets there before the clamp ``second``, and how many have both."""
    steps = runs.assign(steps=runs[column].fillna(math.inf)).groupby(["seed", "clamp"]).steps.mean().unstack()
    both = steps.reindex(columns=[first, second]).dropna()
    return int((both[first] < both[second]).sum()), len(both)
