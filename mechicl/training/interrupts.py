"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mechicl.errors import MechiclError


class Stopped(MechiclError):
    """Training saved its state and stopped, because of a signal."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that receives the signals' numbers, in place of their usual effect."""
    received: list[int] = []
    # Python delivers signals to the main thread alone.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, frame: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
