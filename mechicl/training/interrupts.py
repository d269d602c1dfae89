"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mechicl.errors import MechiclError


class Stopped(MechiclError):
    """Training stopped because of a signal, and can be resumed."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


@contextmanager
def on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls ``handle`` with the signal's number, in place of its usual effect."""
    # Python delivers signals to the main thread alone.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, frame: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
