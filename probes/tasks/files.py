"""Reading a task's file: JSON, JSON Lines, CSV or TSV. Every cell stays text."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from probes.core.checks import ProbeError

MOST_ROWS = 100_000
PAIRS = ("input", "output")
TEXTS = ("clean", "corrupt", "right", "wrong")

_MOST_CHARACTERS = 20_000_000
_LINES_BEFORE_HEADER = 20
_LAYOUTS = (PAIRS, TEXTS, TEXTS[:3])

Rows = Iterator[tuple[str, Any]]
"""Where each row is in the file, and its cells by the columns' names."""


def read_task_file(path: str | os.PathLike[str], columns: Mapping[str, str] | None = None) -> dict[str, list[str]]:
    """Reads a task's file, without a model. `Task.from_file` makes a task of it.

    Args:
        path: JSON, JSON Lines, CSV or TSV, in UTF-8, of up to 100,000 rows and 20 million characters.
        columns: The file's own names for the columns, as in ``{"input": "country"}``.

    Returns:
        Lists of strings under ``input`` and ``output``; or under ``clean``, ``corrupt``, ``right`` and perhaps
        ``wrong``.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("pairs.csv").write_text("word;output\\nnull;NA")
        >>> probes.read_task_file("pairs.csv", {"input": "word"})
        {'input': ['null'], 'output': ['NA']}
    """
    path = Path(path).expanduser()
    if unknown := set(columns or {}) - {*PAIRS, *TEXTS}:
        raise ProbeError(f"A task has no column {min(unknown)!r}: map one of {', '.join(PAIRS + TEXTS)}.")
    names = {name: _plain((columns or {}).get(name, name)) for name in (*PAIRS, *TEXTS)}
    layouts = [{name: names[name] for name in layout} for layout in _LAYOUTS if set(columns or {}) <= set(layout)]
    if not layouts:
        raise ProbeError("A task has either input and output, or clean, corrupt, right and wrong: map one kind.")
    suffix = path.suffix.lower()
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt"):
        raise ProbeError(f"{path} is not a task's file: save it as .csv, .tsv, .json or .jsonl.")
    text = _text(path)
    rows = _json_rows(path, text) if "json" in suffix else _table_rows(path, text, layouts)
    found: dict[str, list[str]] = {}
    for count, (place, row) in enumerate(rows):
        if count == MOST_ROWS:
            raise ProbeError(f"{path} has over {MOST_ROWS:,} rows, which is the limit: give a sample of them.")
        if not isinstance(row, dict):
            raise ProbeError(f'{path}, {place}, is not an object: write it as {{"input": ..., "output": ...}}.')
        cells = {_plain(name): cell for name, cell in row.items()}
        if not found:
            layout = _layout_of(list(cells), layouts) or _refuse_columns(path, list(row))
            found = {name: [] for name in layout}
        for name, column in found.items():
            column.append(_checked_cell(cells.get(names[name]), f"{path}, {place},", names[name]))
        _trim_answers(found, f"{path}, {place},")
    if not found:
        raise ProbeError(f"{path} has no rows: give one for each pair or prompt.")
    return found


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise ProbeError(f"Cannot read {path} ({error.strerror}): check the path.") from error
    except UnicodeError as error:
        raise ProbeError(f"{path} is not UTF-8 text: save it as UTF-8, or in a spreadsheet as CSV UTF-8.") from error
    if "\0" in text:
        raise ProbeError(f"{path} holds zero bytes, as UTF-16 does: save it as UTF-8.")
    if len(text) > _MOST_CHARACTERS:
        raise ProbeError(f"{path} has over {_MOST_CHARACTERS:,} characters, which is the limit: give a sample of it.")
    return text


def _plain(name: str) -> str:
    return name.strip().casefold()


def _layout_of(header: list[str], layouts: list[dict[str, str]]) -> dict[str, str] | None:
    return next((layout for layout in layouts if set(layout.values()) <= set(header)), None)


def _refuse_columns(path: Path, header: list[str]) -> dict[str, str]:
    whole_prompts = set(map(_plain, header)) & set(TEXTS)
    example = "corrupt=corrupted right=label" if whole_prompts else "input=country output=capital"
    raise ProbeError(
        f"{path} has the columns {header!r:.200}, and a task needs input and output, or clean, corrupt, right and "
        f"perhaps wrong: name them so in its first row, or map them, as with --columns {example} (in Python, "
        "Task.from_file takes columns)."
    )


def _trim_answers(found: dict[str, list[str]], place: str) -> None:
    """Of the last row. A space after an answer does not show in a spreadsheet, and would be scored as a token."""
    for name in found.keys() & {"right", "wrong"}:
        found[name][-1] = found[name][-1].rstrip()
    if "wrong" in found and found["right"][-1] == found["wrong"][-1]:
        raise ProbeError(f"{place} has {found['right'][-1]!r:.40} as both right and wrong: give another wrong answer.")


def _checked_cell(cell: Any, place: str, column: str) -> str:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        raise ProbeError(f"{place} has no {column}: fill it in, or delete that row.")
    if not isinstance(cell, str):
        raise ProbeError(f"{place} has {json.dumps(cell):.40} as its {column}: write that as text, in quotes.")
    # Some systems store an accent apart from its letter, which gives other tokens.
    return unicodedata.normalize("NFC", cell)


def _json_rows(path: Path, text: str) -> Rows:
    """Numbers stay as they are written."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    first_line = text.lstrip().partition("\n")[0].rstrip()
    if first_line == "{":
        raise ProbeError(f'{path} holds an object over several lines: write a list, [{{"input": ..., "output": ...}}].')
    is_list = first_line.startswith("[") and path.suffix.lower() == ".json"
    for number, line in [(1, text)] if is_list else enumerate(text.split("\n"), start=1):
        try:
            if is_list:
                yield from ((f"item {index}", row) for index, row in enumerate(decoder.decode(line), start=1))
            elif line.strip():
                yield f"line {number}", decoder.decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ProbeError(
                f"{path}, line {number + getattr(error, 'lineno', 1) - 1}, is not valid JSON "
                f"({getattr(error, 'msg', error)}): write a list of objects, or one object a line."
            ) from error


def _table_rows(path: Path, text: str, layouts: list[dict[str, str]]) -> Rows:
    """The header is the first line that names a task's columns, and it shows which delimiter the file has."""
    lines = io.StringIO(text)
    start = 0
    try:
        for start, line in enumerate(islice(lines, _LINES_BEFORE_HEADER), start=1):
            for delimiter in ",;\t|":
                header = [_plain(name) for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
                if layout := _layout_of(header, layouts):
                    if twice := [name for name in layout.values() if header.count(name) > 1]:
                        raise ProbeError(f"{path} has two columns named {twice[0]}: rename one.")
                    # A space may open an answer, unless the header too has one after each delimiter.
                    spaced = "input" in layout or f"{delimiter} " in line
                    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
                    before = start
                    for cells in reader:
                        if any(map(str.strip, cells)) and list(map(_plain, cells)) != header:
                            yield f"line {start + 1}", _by_column(header, cells, f"{path}, line {start + 1},")
                        start = before + reader.line_num
                    return
    except csv.Error as error:
        raise ProbeError(f"{path}, line {start + 1}, is no valid row ({error}): check its quotes.") from error
    if text.strip():
        _refuse_columns(path, re.split(r"[,;\t|]", text.strip().partition("\n")[0]))


def _by_column(header: list[str], cells: list[str], place: str) -> dict[str, str]:
    named = max(index for index, name in enumerate(header) if name) + 1
    if any(map(str.strip, cells[named:])):
        raise ProbeError(f"{place} has more cells than the header: put quotes around a cell that holds the delimiter.")
    return dict(zip(header, cells, strict=False))
