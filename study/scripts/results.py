"""The stored output of the commands, in docs/results."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "study" / "results"

Rows = list[list[str]]
"""A table's header, and then its body."""
T = TypeVar("T")


def read_result(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def write_result(name: str, result: Any) -> None:
    """A dataclass, as `read_as` takes it."""
    (RESULTS / f"{name}.json").write_bytes(TypeAdapter(type(result)).dump_json(result) + b"\n")


def read_as(kind: type[T], name: str) -> T:
    """As the dataclass that the command printed."""
    return TypeAdapter(kind).validate_python(read_result(name))
