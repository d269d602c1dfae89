"""Progress bars."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


@contextmanager
def progress(description: str, total: int, nested: bool = False) -> Iterator[Callable[[int], Any]]:
    """A bar on standard error that appears only once the work has taken three seconds.

    One that is ``nested`` under another must move the cursor, and so appears only in a terminal.
    """
    options: dict[str, Any] = {"disable": None} if nested else {}
    with tqdm(total=total, desc=description, delay=3, mininterval=0.5, leave=False, **options) as bar:
        yield bar.update


def counted(items: Iterable[T], description: str, total: int, nested: bool = False) -> Iterator[T]:
    with progress(description, total, nested) as advance:
        for item in items:
            yield item
            advance(1)
