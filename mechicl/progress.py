"""Progress bars and messages, all on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from mechicl.text import printable_lines


def say(message: str) -> None:
    tqdm.write(printable_lines(message), file=sys.stderr)


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances a bar. Where there is no terminal, one line stands in for the bar."""
    with tqdm(desc=description, total=total, initial=done, leave=False, disable=None, mininterval=0.25) as bar:
        if bar.disable:
            say(f"{description} ...")
        yield bar.update
