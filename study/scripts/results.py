"""The stored output of the commands and scripts, in study/results, and tidy frames of it."""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechicl.studies.shape import plain
from mechicl.task.layout import UNTRAINED, band_name

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "study" / "results"
ESTIMATE = ["value", "low", "high"]

Row = dict[str, Any]


def write_result(name: str, result: Any) -> None:
    (RESULTS / f"{name}.json").write_text(json.dumps(plain(result)) + "\n", encoding="utf-8")


def frame(path: str) -> pd.DataFrame:
    """A row for each estimate at a path into the results, such as ``explain-{model}.json:tables/accuracy``.

    A ``{name}`` matches any file or key there, and becomes a column. A sweep's ``runs.csv`` takes no keys: it gives
    each run's accuracies as a ``measure`` and its ``value``, with a ``band`` for those that have one.
    """
    files, _, keys = path.partition(":")
    if files.endswith(".csv"):
        return _sweep(RESULTS / files)
    pattern = re.sub(r"{(\w+)}", r"(?P<\1>.+)", files)
    rows: list[Row] = []
    for file in sorted(RESULTS.rglob("*.json*")):
        if match := re.fullmatch(pattern, file.relative_to(RESULTS).as_posix()):
            rows += _rows(_read(file), keys.split("/"), match.groupdict())
    if not rows:
        raise KeyError(f"Nothing in {RESULTS} matches {path}.")
    return pd.DataFrame(rows)


@cache
def _read(file: Path) -> Any:
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".jsonl":
        return {row["step"]: row for row in map(json.loads, text.splitlines())}
    return json.loads(text)


def _sweep(runs_file: Path) -> pd.DataFrame:
    runs = pd.read_csv(runs_file)
    bands = pd.read_csv(runs_file.with_name("bands.csv")).merge(runs[["run", "study", "condition"]])
    bands["band"] = [band_name(ranks) for ranks in zip(bands.first_rank, bands.last_rank, strict=True)]
    both = pd.concat([bands, runs])
    measures = [column for column in both if column.startswith(("icl_", "iwl_"))]
    rows = both.melt(list(both.columns.difference(measures)), measures, "measure").dropna(subset="value")
    rows.loc[rows.measure.str.startswith("icl_untrained"), "band"] = band_name(UNTRAINED)
    return rows


def _rows(node: Any, keys: list[str], labels: Row) -> Iterator[Row]:
    if not keys:
        yield from (labels | row for row in _estimates(node))
        return
    if not isinstance(node, dict | list):
        return
    key, *rest = keys
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        if key.startswith("{"):
            yield from _rows(child, rest, labels | {key.strip("{}"): name})
        elif key == str(name):
            yield from _rows(child, rest, labels)


def _estimates(node: Any) -> Iterator[Row]:
    """From a study's table, a probe's result, one estimate, or a plain value."""
    match node:
        case [{}, *_]:
            yield from node
        case {"axes": axes, "values": values, "low": low, "high": high}:
            numbers = np.array([values, low, high], dtype=float).reshape(3, -1).T
            for labels, estimate in zip(product(*axes.values()), numbers, strict=True):
                yield dict(zip([*axes, *ESTIMATE], [*labels, *estimate], strict=True))
        case {"value": _}:
            yield node
        case [float(), float(), float()]:
            yield dict(zip(ESTIMATE, node, strict=True))
        case [] | [str(), *_]:
            yield {"value": ", ".join(node) or "nothing"}
        case float() | int() | str():
            yield {"value": node}
