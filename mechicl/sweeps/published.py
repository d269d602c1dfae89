"""Published figures, read from plots. Accuracies are good to about ±0.03 (Chan et al., 2022, figures 2 to 8)."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mechicl.sweeps.conditions import Settings
from mechicl.sweeps.studies import grid

_ICL = "icl_01_two_choice"
_BURSTINESS = grid(p_bursty=(0.0, 0.5, 0.9, 1.0))
_CLASSES = grid(classes=(100, 1600, 12_800))
_SKEWS = grid(alpha=(0.0, 0.5, 1.0, 1.5, 2.0, 3.0))
_USUAL: dict[str, Any] = {"architecture": "transformer", "classes": 1600, "p_bursty": 0.9, "exemplars": 20}
_USUAL |= {"labels_per_class": 1} | dict.fromkeys(("alpha", "noise", "supports", "p_repeat", "p_relabel"), 0)
# A missing column or an empty cell means the default.
_USUAL_IF_GIVEN = {"pairs": (8,), "clamp": ("", "none")}

CLAMP_LOSS = 0.35
CLAMP_SEQUENCES = {"none": 290_000, "previous-token": 195_000, "copy": 35_000, "match": 28_000}
"""Training sequences until the loss falls to ``CLAMP_LOSS``, slowest first (Singh et al., 2024, figure 5b)."""

# For each study: a column of the tables, the conditions, and the value of each.
_PUBLISHED: dict[str, list[tuple[str, list[Settings], Sequence[float]]]] = {
    "burstiness": [
        (_ICL, _BURSTINESS, (0.50, 0.54, 0.68, 0.77)),
        ("iwl_rare_full", _BURSTINESS, (0.91, 0.79, 0.25, 0)),
    ],
    "classes": [(_ICL, _CLASSES, (0.50, 0.67, 0.93)), ("iwl_rare_full", _CLASSES, (1, 0.26, 0))],
    "labels": [(_ICL, grid(labels_per_class=(1, 2, 5, 10)), (0.75, 0.87, 0.88, 0.88))],
    "variation": [
        (
            _ICL,
            grid(exemplars=(1,), noise=(0.0, 0.1, 0.5), p_bursty=(0.5, 0.9, 1.0)),
            (0.50, 0.50, 0.50, 0.50, 0.50, 0.88, 0.50, 0.66, 0.93),
        )
    ],
    "zipf": [
        (_ICL, _SKEWS, (0.73, 0.84, 0.88, 0.50, 0.50, 0.50)),
        ("iwl_common_full", _SKEWS, (0.04, 0.13, 0.94, 1, 1, 0.74)),
    ],
    "architecture": [(_ICL, grid(architecture=("lstm", "rnn")), (0.50, 0.50))],
}


def published(run: Mapping[str, Any]) -> dict[str, float]:
    """By column, for a row of ``runs.csv``. Without skew the paper's IWL is of all classes. Its ICL stands under both
    pairs of labels that it may mean: the two commonest, as its text says, and the two rarest, as in its code.

    A run whose data distribution or architecture is not the paper's has no such values.
    """
    if any(pd.notna(run.get(name)) and run[name] not in values for name, values in _USUAL_IF_GIVEN.items()):
        return {}
    usual = _USUAL | ({"classes": 12_800} if run["study"] == "zipf" else {})
    found = {
        column: float(value)
        for column, conditions, values in _PUBLISHED.get(run["study"], [])
        for condition, value in zip(conditions, values, strict=True)
        if all(run[name] == setting for name, setting in {**usual, **condition}.items())
    }
    return found | ({"icl_commonest_pair_two_choice": found[_ICL]} if _ICL in found else {})
