"""A user's own metrics of each finished run, named on the command line as ``MODULE:FUNCTION``."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from mechicl.config import Config
from mechicl.errors import MechiclError, check_function
from mechicl.progress import progress
from mechicl.runs.storage import write_json
from mechicl.sweeps.store import Store

Metrics = Mapping[str, Callable[[Any], Any]]

_TAKEN = (
    "study",
    "condition",
    "run",
    "status",
    "parameters",
    "flops",
    "episodes",
    *(each.name for each in fields(Config)),
)


def column_of(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def import_metrics(names: Sequence[str]) -> Metrics:
    """By the names of their columns, which are the functions' own."""
    metrics = {}
    for name in names:
        try:
            function = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise MechiclError(
                f"--metric {name} cannot be imported ({error}): for the function score in mine.py, in this folder, "
                "write mine:score."
            ) from error
        check_function(f"--metric {name}", function, "model")
        if (column := column_of(name)) in metrics or column in _TAKEN:
            raise MechiclError(f"The tables have a column {column!r} already: give your function another name.")
        metrics[column] = function
    return metrics


def measure_own(metrics: Metrics, keys: Sequence[str], store: Store) -> None:
    """Adds them to each finished run's summary. They are measured anew every time, as a function may have changed."""
    # These need TransformerLens, which a sweep otherwise does without.
    from mechicl.runs.loading import load
    from mechicl.training.user_evaluations import named_numbers

    with progress("Measuring your metrics", len(keys)) as advance:
        for key in keys:
            if (summary := store.summary(key)) is not None and summary["status"] == "finished":
                found: dict[str, float | None] = {}
                for name, metric in metrics.items():
                    try:
                        value = metric(load(store.folder(key).path))
                    except Exception as error:
                        error.add_note(f"Your metric {name} failed. The runs are saved, and will not train again.")
                        raise
                    found |= named_numbers(name, value, taken=[*found, *summary["metrics"], *_TAKEN])
                write_json(store.summary_file(key), summary | {"own": summary.get("own", {}) | found})
            advance(1)
