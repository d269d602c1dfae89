"""Progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], Any]]:
    """A bar on standard error that appears only once the work has taken three seconds."""
    with tqdm(total=total, desc=description, delay=3, mininterval=0.5, leave=False) as bar:
        yield bar.update
