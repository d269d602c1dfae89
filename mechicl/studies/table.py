"""A tidy frame, and how to lay it out for a terminal, for Markdown and for HTML."""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from mechicl.studies.shared.intervals import Estimate
from mechicl.text import print_table, print_text, printable

_ESTIMATE = ["value", "low", "high"]
_BAR = 24

Cells = Mapping[tuple[Any, ...], Estimate | float | int | None]
"""By their keys. A plain number has no interval, and None was not measured."""


@dataclass(frozen=True, eq=False)
class Table:
    """One table of a `Study`.

    Attributes:
        caption: How to read it.
        frame: A row for each estimate: its keys, and then ``value``, ``low`` and ``high``, as from a probe's
            ``to_frame``. A frame without a ``value`` is shown as it is.
        across: The key whose labels run across the page, a column each.
        heading: Without ``across``, the heading of the values.
        spec: The format of the numbers.
        specs: Other formats, by a column's label.
        intervals: Whether to show the intervals. The frame has them either way.
        full_bar: If given, each row ends in a bar, which a value of this size fills.

    Examples:
        >>> table = mechicl.Table.of("Accuracy.", ["band", "measure"], {("1 to 10", "full"): 0.25})
        >>> print(table.to_markdown())
        | band | full |
        | --- | --- |
        | 1 to 10 | 0.25 |
    """

    caption: str
    frame: pd.DataFrame
    across: str | None = None
    heading: str = "value"
    spec: str = "z.2f"
    specs: Mapping[str, str] = field(default_factory=dict)
    intervals: bool = True
    full_bar: float | None = None

    @classmethod
    def of(cls, caption: str, keys: Sequence[str], cells: Cells, **layout: Any) -> "Table":
        """From ``{(label, ...): estimate}``, with a label for each of ``keys``. The last key runs across."""
        rows = []
        for labels, cell in cells.items():
            if cell is not None:
                numbers = astuple(cell) if isinstance(cell, Estimate) else (cell, math.nan, math.nan)
                rows.append([*labels, *map(float, numbers)])
        layout.setdefault("across", keys[-1])
        return cls(caption, pd.DataFrame(rows, columns=[*keys, *_ESTIMATE]), **layout)

    @property
    def columns(self) -> list[str]:
        """The headings, as they are shown."""
        headings = [str(name).replace("_", " ") for name in (*self._keys, *self._labels_across)]
        return headings + [""] * (self.full_bar is not None)

    @property
    def rows(self) -> list[list[str]]:
        """The cells, as they are shown."""
        records = self.frame.to_dict("records")
        if "value" not in self.frame:
            return [self._keys_of(record) for record in records]
        if self.across is None:
            return [[*self._keys_of(each), self._cell(each, self.heading), *self._bar(each)] for each in records]
        rows: dict[tuple[str, ...], dict[Any, str]] = {}
        for record in records:
            label = record[self.across]
            rows.setdefault(tuple(self._keys_of(record)), {})[label] = self._cell(record, label)
        return [[*keys, *(row.get(label, "") for label in self._labels_across)] for keys, row in rows.items()]

    def show(self) -> None:
        """Prints it under its caption."""
        print_text(self.caption)
        if len(self.frame):
            print_table(self.columns, self.rows, left=len(self._keys) if "value" in self.frame else 1)

    def to_markdown(self) -> str:
        """Without the caption."""

        def line(cells: Iterable[str]) -> str:
            escaped = (re.sub(r"[\\|*_`<&~$]|\](?=[(\[])", r"\\\g<0>", printable(cell)) for cell in cells)
            return f"| {' | '.join(escaped)} |"

        return "\n".join(map(line, (self.columns, ["---"] * len(self.columns), *self.rows)))

    def to_html(self) -> str:
        """Without the caption."""

        def row(tag: str, cells: Iterable[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        return f"<table><thead>{row('th', self.columns)}</thead><tbody>{body}</tbody></table>"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.caption)}</p>{self.to_html()}"

    @cached_property
    def _keys(self) -> list[str]:
        return [name for name in self.frame if name not in (*_ESTIMATE, self.across)]

    @cached_property
    def _labels_across(self) -> list[Any]:
        if "value" not in self.frame:
            return []
        return list(dict.fromkeys(self.frame[self.across])) if self.across else [self.heading]

    def _keys_of(self, record: Mapping[Any, Any]) -> list[str]:
        def shown(name: str) -> str:
            if pd.isna(key := record[name]):
                return ""
            return format(key, self.specs.get(name, self.spec if isinstance(key, float) else ""))

        return [shown(name) for name in self._keys]

    def _cell(self, record: Mapping[Any, Any], label: Any) -> str:
        spec = self.specs.get(label, self.spec)
        if not self.intervals or pd.isna(record.get("low")):
            return format(record["value"], spec)
        return format(Estimate(record["value"], record["low"], record["high"]), spec)

    def _bar(self, record: Mapping[Any, Any]) -> list[str]:
        if self.full_bar is None:
            return []
        mark = "#" if record["value"] > 0 else "-"
        return [mark * round(_BAR * abs(record["value"]) / self.full_bar)]


def nonempty(**tables: Table) -> dict[str, Table]:
    return {name: table for name, table in tables.items() if len(table.frame)}
