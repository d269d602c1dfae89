"""Put the tables of study/tables.toml into the pages, between ``<!-- table: NAME -->`` and ``<!-- end -->``."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

import pandas as pd

from mechicl import Table
from study.scripts.results import ESTIMATE, ROOT, frame

TABLES = tomllib.loads((ROOT / "study" / "tables.toml").read_text(encoding="utf-8"))
LABELS = TABLES.pop("labels")


def _chosen(rows: pd.DataFrame, key: str, labels: list[str] | Mapping[str, str]) -> pd.DataFrame:
    """The rows with these labels, in their order, and with the names that a mapping gives them."""
    names = labels if isinstance(labels, Mapping) else {label: label for label in labels}
    parts = {label: rows[rows[key].astype(str) == label].assign(**{key: name}) for label, name in names.items()}
    if missing := [label for label, part in parts.items() if part.empty]:
        raise KeyError(f"No row has the {key} {missing}: there are {list(rows[key].unique())}.")
    return pd.concat(parts.values())


def table(paths: list[str], keys: dict[str, str], where: str = "", seeds: bool = False, **options: Any) -> Table:
    """From an entry of tables.toml, whose header explains the arguments."""
    rows = pd.concat(map(frame, paths), ignore_index=True)
    if where:
        rows = rows.query(where)
    # The last sort decides the order of the rows, so the first key comes last.
    for key, labels in reversed(options.pop("labels", {}).items()):
        rows = _chosen(rows, key, LABELS[labels] if isinstance(labels, str) else labels)
    if seeds:
        rows = rows.groupby(list(keys), sort=False).value.agg(value="mean", low="min", high="max", count="size")
        rows.loc[rows["count"] == 1, ["low", "high"]] = float("nan")
        rows = rows.reset_index()
    elif rows.duplicated(list(keys)).any():
        raise ValueError(f"{paths} have several rows for the same {list(keys)}.")
    rows = rows.reindex(columns=[*keys, *ESTIMATE]).rename(columns=keys)
    return Table("", rows, across=list(keys.values())[-1], **options)


def filled(page: str) -> str:
    def marked(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n\n{table(**TABLES[match[1]]).to_markdown()}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", marked, page, flags=re.S)


if __name__ == "__main__":
    for file in [*ROOT.glob("docs/*.md"), *ROOT.glob("study/*.md")]:
        file.write_text(filled(file.read_text(encoding="utf-8")), encoding="utf-8")
