"""Each condition's accuracies band by band, for the studies of the selection failure."""

import math
from collections.abc import Callable
from functools import partial

import pandas as pd
import seaborn
from matplotlib.figure import Figure

from mechicl.studies.table import Table
from mechicl.sweeps.conditions import CURE_ARMS, CURE_PAPER_ARMS, CURE_SCALE_ARMS
from mechicl.sweeps.dynamics import ICL_APPEARS, with_dynamics
from mechicl.sweeps.plan import as_value
from mechicl.sweeps.tables import Tables
from mechicl.sweeps.views.cells import seed_by_seed, spread
from mechicl.task.layout import UNTRAINED, band_name

_MEASURES = {"icl_band_full": "Full-output ICL", "icl_band_two_choice": "Two-choice ICL", "iwl_band_full": "IWL"}
_ARMS = {"cure": CURE_ARMS, "cure-long": CURE_ARMS, "cure-paper": CURE_PAPER_ARMS, "cure-scale": CURE_SCALE_ARMS}
_SPREAD = "Each cell is the mean [lowest, highest] over seeds."


def _named(runs: pd.DataFrame) -> pd.DataFrame:
    """With each run's ``name``, which is its condition's unless that has a shorter one."""
    runs = runs[runs.status == "finished"].assign(name=lambda rows: rows.condition)
    for name, condition in (arm for study in runs.study.unique() for arm in _ARMS.get(study, {}).items()):
        wanted = pd.Series({setting: as_value(setting, value) for setting, value in condition.items()})
        chosen = (runs.reindex(columns=wanted.index) == wanted).all(axis=1)
        if runs.condition[chosen].nunique() == 1:
            runs.loc[chosen, "name"] = name
    return runs


def _by_band(study: Tables) -> pd.DataFrame:
    """A row for each run and band, with the labels that training never shows as the last band."""
    runs = _named(study.runs)
    bands = study.bands.sort_values("first_rank", kind="stable")
    bands = bands.assign(band=[band_name(ranks) for ranks in zip(bands.first_rank, bands.last_rank, strict=True)])
    scores = {
        f"icl_band_{scoring}": runs.get(f"icl_untrained_{scoring}", math.nan) for scoring in ("full", "two_choice")
    }
    untrained = runs[["run"]].assign(band=band_name(UNTRAINED), **scores)
    rows = pd.concat([bands.reindex(columns=["run", "band", *_MEASURES]), untrained])
    return runs[["run", "name"]].merge(rows, on="run")


def band_table(measure: str, study: Tables) -> Table:
    found = _by_band(study).dropna(subset=measure)
    bands = list(found.band.unique())
    rows = [
        [name, *(spread(runs[runs.band == band][measure]) for band in bands)]
        for name, runs in found.groupby("name", sort=False)
    ]
    of = "classes" if measure.startswith("iwl") else "labels"
    return Table(
        f"{_MEASURES[measure]}, by the rank of the {of}. {_SPREAD}", pd.DataFrame(rows, columns=["condition", *bands])
    )


def onset_table(study: Tables) -> Table:
    rows = [
        [name, *(seed_by_seed(runs[key]) for key in ("steps_to_middle_icl", "steps_to_icl"))]
        for name, runs in _named(with_dynamics(study)).groupby("name", sort=False)
    ]
    caption = f"The first row of metrics with a two-choice ICL of {ICL_APPEARS}, seed by seed."
    return Table(caption, pd.DataFrame(rows, columns=["condition", "steps, middle labels", "steps, 100 rarest labels"]))


CURE_TABLES: list[Callable[[Tables], Table]] = [*(partial(band_table, measure) for measure in _MEASURES), onset_table]


def draw_cure(figure: Figure, study: Tables) -> None:
    """The usual recipe and the cure are drawn boldly, and the other conditions thinly."""
    found = _by_band(study)
    names = list(found["name"].unique())
    bands = list(found.band.unique())
    others = iter(seaborn.color_palette("husl", len(names)))
    bold = {"usual recipe": "0.1", "tied, frozen, no bias": "C0"}
    colours = {name: bold.get(name) or next(others) for name in names}
    for ax, (measure, title) in zip(figure.subplots(1, 3, sharey=True), _MEASURES.items(), strict=True):
        for name, rows in found.groupby("name", sort=False):
            ends = rows.groupby("band")[measure].agg(["mean", "min", "max"]).reindex(bands)
            style = {"linewidth": 3, "zorder": 3} if name in bold else {"linewidth": 1, "linestyle": "--"}
            ax.plot(range(len(bands)), ends["mean"], marker=".", color=colours[name], label=name, **style)
            ax.fill_between(range(len(bands)), ends["min"], ends["max"], color=colours[name], alpha=0.12, linewidth=0)
        ax.set_xticks(range(len(bands)), bands, rotation=30, ha="right")
        ax.set(title=title, xlabel="rank; 1 is the commonest", ylim=(-0.05, 1.05))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
