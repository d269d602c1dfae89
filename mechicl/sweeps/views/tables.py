"""What a sweep prints and draws from its tables."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mechicl.sweeps.dynamics import with_dynamics
from mechicl.sweeps.published import published
from mechicl.sweeps.studies import Study
from mechicl.sweeps.tables import Tables
from mechicl.sweeps.views.cells import spread
from mechicl.sweeps.views.dynamics import SUMMARIES
from mechicl.sweeps.views.plots import plot_study
from mechicl.text import print_table, print_text, printable
from probes import save_figure

_COLUMNS = {
    "icl_commonest_pair_two_choice": "ICL, 2 commonest",
    "icl_01_two_choice": "ICL, 2 rarest",
    "icl_rare_two_choice": "ICL, 100 rarest",
    "icl_rare_full": "the same, full output",
    "icl_untrained_full": "never trained, full output",
    "iwl_common_full": "IWL, top ten",
    "iwl_rare_full": "IWL, others",
    "induction": "induction",
}


def draw(chosen: Mapping[str, Study], tables: Tables, folder: Path) -> dict[str, Path]:
    """The figure of each study that has rows."""
    figures = {name: folder / f"{name}.png" for name in chosen if name in set(tables.runs.study)}
    for name, path in figures.items():
        save_figure(plot_study(tables, name, chosen[name].question), path, dpi=80)
    return figures


def as_json(tables: Tables, figures: Mapping[str, Path]) -> dict[str, Any]:
    """A study of how training unfolds also has what `with_dynamics` reads off each run's curves."""
    found = {}
    for name, path in figures.items():
        runs = with_dynamics(tables.of(name)) if name in SUMMARIES else tables.of(name).runs
        found[name] = {"figure": str(path), "runs": json.loads(runs.to_json(orient="records"))}
    return found


def show(chosen: Mapping[str, Study], tables: Tables, figures: Mapping[str, Path], own: Collection[str] = ()) -> None:
    """``own`` names the user's metrics, which get columns too."""
    for name, path in figures.items():
        runs = tables.of(name).runs
        minutes = runs.seconds.sum() / 60
        print(f"\n{name}, {chosen[name].question}\n{len(runs)} runs, {minutes:.1f} minutes of training")
        costs = ["parameters", "TFLOP"] if runs.architecture.nunique() > 1 else []
        mine = [column for column in runs if any(column == each or column.startswith(f"{each}_") for each in own)]
        titles = _COLUMNS | dict(zip(mine, mine, strict=True))
        rows = []
        for condition, group in runs.groupby("condition", sort=False):
            rows.append([condition + _diverged(group), str(len(group)), *(_cell(group, name) for name in titles)])
            if costs:
                rows[-1] += [f"{group.parameters.iloc[0]:,}", f"{group.flops.mean() / 1e12:.3g}"]
        print_table(["condition", "seeds", *titles.values(), *costs], rows)
        for summary in SUMMARIES.get(name, ()) if (runs.status == "finished").any() else ():
            summary(tables.of(name)).show()
        print(f"Saved the figure as {printable(str(path))}")
    if figures:
        print()
        print_text(
            f"Each cell is the mean [lowest, highest] over seeds, on {runs.episodes.min():,} episodes a run, with the "
            "paper's value in parentheses. Runs that diverged are left out. ICL is on held-out classes: first "
            "two-choice under the two commonest labels, which the paper says that it tests, and under the two rarest, "
            "which its code tests; then under the 100 rarest, which vary less. "
            "Two-choice chance is 0.5. Induction is the best head's score, from 0 at chance to 1."
        )
        every_run = printable(str(path.parent / "runs.csv"))
        print(f"Every run's figures are in {every_run}, and each condition's in conditions.csv")


def _cell(runs: pd.DataFrame, column: str) -> str:
    if column not in runs or (values := runs[column][runs.status == "finished"].dropna()).empty:
        return ""
    paper = published(runs.iloc[0]).get(column)
    return spread(values) + ("" if paper is None else f" ({paper:.2f})")


def _diverged(runs: pd.DataFrame) -> str:
    count = (runs.status == "diverged").sum()
    return f" ({count} diverged)" if count else ""
