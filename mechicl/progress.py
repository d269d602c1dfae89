"""Progress bars and messages, all on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar. Where there is no terminal, one line stands in for the bar."""
    if not console.is_terminal:
        say(f"{description} ...")
        yield lambda amount: None
        return
    with Progress(console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)
