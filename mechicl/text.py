"""Text and tables for the terminal. A name, a label or a path that a user gave stays text."""

import textwrap
from collections.abc import Iterable


def printable(text: str) -> str:
    """With what could steer a terminal, such as an escape character or a line break, spelt out as Python would."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    """The same for a message of several lines."""
    return "\n".join(map(printable, text.split("\n")))


def listed(names: Iterable[object]) -> str:
    """As in ``a, b and c``."""
    *first, last = map(str, names)
    return f"{', '.join(first)} and {last}" if first else last


def print_text(text: str) -> None:
    print(textwrap.fill(printable(text), 100, break_on_hyphens=False, break_long_words=False))


def print_table(columns: Iterable[str], rows: Iterable[Iterable[str]], left: int = 1) -> None:
    """The first ``left`` columns align left, as do untitled ones. No terminal is so narrow that a number gets cut."""
    import rich.box
    import rich.console
    import rich.table

    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(printable(column), justify="left" if index < left or not column else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    rich.console.Console(width=240, markup=False, emoji=False, highlight=False).print(table)
