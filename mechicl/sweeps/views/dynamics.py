"""The tables of the studies that ask when ICL appears, and whether it lasts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import pandas as pd

from mechicl.studies.table import Table
from mechicl.sweeps.dynamics import ICL_APPEARS, ICL_FADES, sooner, with_dynamics
from mechicl.sweeps.published import CLAMP_LOSS, CLAMP_SEQUENCES
from mechicl.sweeps.tables import Tables
from mechicl.sweeps.views.bands import CURE_TABLES, band_table
from mechicl.sweeps.views.cells import seed_by_seed, spread


def onset_table(study: Tables) -> Table:
    runs = with_dynamics(study).query("status == 'finished'")
    rows = []
    for condition, group in runs.groupby("condition", sort=False):
        theirs = CLAMP_SEQUENCES.get(group["clamp"].iloc[0])
        to_icl = seed_by_seed(group.steps_to_icl)
        to_loss = seed_by_seed(group.steps_to_loss)
        rows.append([condition, to_icl, to_loss, f"{theirs:,}" if theirs else ""])
    columns = ["condition", f"steps to ICL of {ICL_APPEARS}", f"steps to a loss of {CLAMP_LOSS}", "published sequences"]
    caption = "Steps are given seed by seed. The last column is Singh et al.'s (2024), to the same loss. "
    return Table(caption + _ordering(runs), pd.DataFrame(rows, columns=columns))


def _ordering(runs: pd.DataFrame) -> str:
    """Each step of the published ordering, by the published measure."""
    counts = {(fast, slow): sooner(runs, "steps_to_loss", fast, slow) for slow, fast in pairwise(CLAMP_SEQUENCES)}
    if not all(seeds for _, seeds in counts.values()) or runs.steps_to_loss.isna().all():
        return "These runs are too few or too short to test their ordering."
    holds = "holds" if all(wins == seeds for wins, seeds in counts.values()) else "does not hold in full"
    parts = (f"{fast} comes before {slow} in {wins} of {seeds} seeds" for (fast, slow), (wins, seeds) in counts.items())
    return f"Their ordering {holds}: {'; '.join(parts)}."


def fading_table(study: Tables) -> Table:
    runs = with_dynamics(study).query("status == 'finished'")
    titles = {
        "peak_two_choice": "two-choice ICL, peak",
        "icl_rare_two_choice": "two-choice ICL, end",
        "peak_full": "full-output ICL, peak",
        "icl_rare_full": "full-output ICL, end",
        "iwl_rare_full": "IWL, end",
    }
    rows = [
        [condition, seed_by_seed(group.steps_to_fade), *(spread(group[column]) for column in titles)]
        for condition, group in runs.groupby("condition", sort=False)
    ]
    caption = (
        f"ICL has faded once its full-output accuracy has passed {ICL_FADES} and stays below that again. Those steps "
        "are given seed by seed. A peak is the best row of metrics, so chance raises it a little."
    )
    return Table(caption, pd.DataFrame(rows, columns=["condition", "steps until ICL fades", *titles.values()]))


SUMMARIES: dict[str, Sequence[Callable[[Tables], Table]]] = {
    "clamps": [onset_table],
    "transience": [fading_table],
    "lessons": [partial(band_table, "icl_band_full")],
    "lessons-12l": [partial(band_table, "icl_band_full")],
    **dict.fromkeys(("cure", "cure-long", "cure-paper", "cure-scale", "cure-12l"), CURE_TABLES),
}
"""The further tables that some studies have."""
