"""A sweep's results as CSV files, which are all that its figures need. ``docs/formats.md`` describes them."""

import io
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from mechicl.config import CHECKPOINTS, Config
from mechicl.errors import MechiclError
from mechicl.runs import upgrade
from mechicl.runs.storage import write_bytes
from mechicl.runs.version import METRICS_FORMAT, check_format
from mechicl.sweeps.plan import Run, as_value
from mechicl.sweeps.store import Store
from mechicl.system import as_text, locked

_SECONDS_TO_WAIT = 30
_NEEDED = {"runs": ("study", "condition", "seed"), "curves": ("step",), "bands": ("first_rank", "last_rank")}


@dataclass(frozen=True)
class Tables:
    """``runs`` has a row for each run of each study. ``curves`` and ``bands`` join it on the ``run`` column."""

    runs: pd.DataFrame
    curves: pd.DataFrame
    bands: pd.DataFrame

    @classmethod
    def read(cls, folder: Path) -> "Tables":
        return cls(_read(folder, "runs"), _read(folder, "curves"), _read(folder, "bands"))

    def of(self, study: str) -> "Tables":
        """One study's rows, with each run's settings beside its curves and bands."""
        runs = self.runs[self.runs.study == study]

        def joined(rows: pd.DataFrame) -> pd.DataFrame:
            return runs[["run", *runs.columns.difference(rows.columns)]].merge(rows, on="run")

        return Tables(runs, joined(self.curves), joined(self.bands))


def record(runs: list[Run], store: Store, folder: Path) -> None:
    """Replaces the rows of these runs' studies with those that are finished. Other studies' rows stay."""
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in _NEEDED}
    seen = set()
    for run in runs:
        if (summary := store.summary(run.key)) is None:
            continue
        rows["runs"].append(_row(run, summary))
        if run.key not in seen:
            seen.add(run.key)
            rows["curves"] += [{"run": run.key} | _rounded(row) for row in store.folder(run.key).read_metrics()]
            rows["bands"] += [{"run": run.key} | band for band in summary["bands"]]
    if not seen:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock", _SECONDS_TO_WAIT, "writing these tables"):
        old = Tables.read(folder)
        new = {name: pd.DataFrame(rows[name]).assign(format=METRICS_FORMAT) for name in rows}
        others = old.runs[~old.runs.study.isin(new["runs"].study)]
        for name in ("curves", "bands"):
            table = getattr(old, name)
            _write(folder / f"{name}.csv", table[table.run.isin(set(others.run) - seen)], new[name], "run")
        _write(folder / "runs.csv", others, new["runs"], "study")
        combined = across_seeds(Tables.read(folder).runs).assign(format=METRICS_FORMAT)
        _write(folder / "conditions.csv", combined[:0], combined, "study")


def _row(run: Run, summary: dict[str, Any]) -> dict[str, Any]:
    names = {"study": run.study, "condition": run.condition, "run": run.key, "status": summary["status"]}
    settings = {key: as_value(key, value) for key, value in asdict(run.config).items()}
    settings |= {key: as_text(Path(settings[key]).name) for key in ("data", *CHECKPOINTS)}
    costs = {name: summary[name] for name in ("steps", "seconds", "parameters", "flops", "episodes")}
    return names | settings | costs | _rounded(summary["metrics"]) | summary.get("own", {})


def _rounded(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: None if value is None else round(value, 4) for name, value in metrics.items()}


def across_seeds(runs: pd.DataFrame) -> pd.DataFrame:
    """For each study, condition and metric: the finished runs' number, mean, standard deviation and range."""
    skipped = {"format", *(setting.name for setting in fields(Config))}
    finished = runs[runs.status == "finished"]
    metrics = [column for column in finished.infer_objects().select_dtypes("number") if column not in skipped]
    long = finished.melt(["study", "condition"], metrics, "metric").dropna().astype({"value": float})
    values = long.groupby(["study", "condition", "metric"], sort=False).value
    return values.agg(seeds="count", mean="mean", std="std", lowest="min", highest="max").round(4).reset_index()


def _read(folder: Path, name: str) -> pd.DataFrame:
    path = folder / f"{name}.csv"
    columns = ["format", "run", *_NEEDED[name]]
    if not path.exists():
        return pd.DataFrame(columns=columns)
    try:
        table = pd.read_csv(path, dtype={"run": str, "study": str, "condition": str}, encoding="utf-8-sig")
        newest = pd.to_numeric(table[columns].format).max()
    except (ValueError, KeyError) as error:
        raise MechiclError(f"{path} is not a sweep's table: move it away, or give another --results.") from error
    if len(table):
        check_format(int(newest), path, METRICS_FORMAT)
    # A copy joins the columns into blocks. With over 100 apart, pandas warns whenever one is added.
    return upgrade.table(name, table).copy()


def _write(path: Path, kept: pd.DataFrame, new: pd.DataFrame, order: str) -> None:
    if parts := [part for part in (new, kept) if len(part)]:
        table = pd.concat(parts).sort_values(order, kind="stable")
        table[["format", *table.columns.drop("format")]].to_csv(text := io.StringIO(), index=False, lineterminator="\n")
        write_bytes(path, text.getvalue().encode())
