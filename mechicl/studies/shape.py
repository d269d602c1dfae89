"""The one shape of a study's result: its tables, its sentences, its figure and its JSON."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from matplotlib.figure import Figure

from mechicl.errors import MechiclError
from mechicl.studies.table import Table
from mechicl.text import print_text
from probes import save_figure


class Study(ABC):
    """What every study returns. A subclass is a dataclass of measurements, which defines `tables` and `figure`.

    Examples:
        >>> list(mechicl.measure_accuracy(model, 16).tables()["accuracy"].frame)
        ['evaluation', 'ranks', 'measure', 'value', 'low', 'high']
    """

    @abstractmethod
    def tables(self) -> dict[str, Table]:
        """Its tables by name. Each has a tidy pandas ``frame``."""

    @abstractmethod
    def figure(self) -> Figure:
        """A new Matplotlib figure of it."""

    def summary(self) -> list[str]:
        """What the tables amount to, in paragraphs."""
        return []

    def measurements(self) -> dict[str, Any]:
        """What its JSON holds beside the tables: by default its fields, but for those with ``repr=False``."""
        return _fields_of(self)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Its figure, saved to ``path`` if given, which may end in .png, .svg or .pdf."""
        figure = self.figure()
        if path is not None:
            save_figure(figure, path)
        return figure

    def show(self) -> None:
        """Prints its tables and its summary."""
        for table in self.tables().values():
            table.show()
        for paragraph in self.summary():
            print_text(paragraph)

    def to_dict(self) -> dict[str, Any]:
        """As ``--json`` prints it: the measurements, the ``summary``, and the rows of the ``tables``."""
        tables = {name: table.frame.to_dict("records") for name, table in self.tables().items()}
        return plain(self.measurements() | {"summary": self.summary(), "tables": tables})


def plot(study: Study, path: str | os.PathLike[str] | None = None) -> Figure:
    """Draws a study, as ``study.plot(path)`` does.

    Args:
        study: Any `Study`.
        path: Where to save it, if anywhere. The name ends in .png, .svg or .pdf.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> figure = mechicl.plot(explanation, "explanation.png")
    """
    if not isinstance(study, Study):
        raise MechiclError(f"Cannot plot this {type(study).__name__}: give a study, or call a probe's result.plot().")
    return study.plot(path)


def plain(value: Any) -> Any:
    """In the types of JSON, with None for a number that is not finite."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if is_dataclass(value):
        return plain(_fields_of(value))
    if isinstance(value, Mapping):
        return _plain_mapping(value)
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _plain_mapping(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """A key of several labels, as for the cells of a `Table`, becomes a level for each."""
    nested: dict[str, Any] = {}
    for key, value in mapping.items():
        *outer, last = key if isinstance(key, tuple) else (key,)
        level = nested
        for label in outer:
            level = level.setdefault(str(label), {})
        level[str(last)] = plain(value)
    return nested


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
