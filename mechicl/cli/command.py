"""Flags, errors and output, the same for every command."""

import argparse
import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from mechicl.allocator import keep_freed_memory
from mechicl.config import check_range, flag_of
from mechicl.errors import MechiclError
from mechicl.text import printable_lines


class Parser(argparse.ArgumentParser):
    """Has ``--json`` and ``--device``, and reports a bad flag in one line."""

    def __init__(self, command: str, description: str | None) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(prog=f"python -m mechicl {command}", description=description, allow_abbrev=False)
        self.add_argument("--json", action="store_true", help="print only JSON on standard output")
        self.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")

    def error(self, message: str) -> NoReturn:
        raise MechiclError(f"{message}. See {self.prog} --help.")

    def note_ignored(self, args: argparse.Namespace, name: str, reason: str) -> None:
        if str(getattr(args, name)) != str(self.get_default(name)):
            print(f"{flag_of(name)} has no effect {reason}.", file=sys.stderr)

    def add_number(self, flag: str, default: float, low: float, high: float, help: str) -> None:
        """A flag of the default's type that refuses values outside ``low`` to ``high``."""

        class Bounded(argparse.Action):
            def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: Any = None) -> None:
                check_range(flag, value, low, high)
                setattr(namespace, self.dest, value)

        self.add_argument(
            flag, type=type(default), default=default, action=Bounded, help=f"{help} (default: {default})"
        )


@contextmanager
def importing() -> Iterator[None]:
    """Libraries make a million objects that never die. Searching those for garbage is a fifth of a short command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps({"format": 1} | content, indent=2, allow_nan=False))


def run(main: Callable[[list[str]], None]) -> NoReturn:
    """Runs a command. What the user can fix ends in one line on standard error, without a traceback."""
    try:
        keep_freed_memory()
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable_lines(str(message))}\n"
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A pipe's encoding may lack some characters of a name or a message.
            sys.stdout.reconfigure(errors="backslashreplace")
        main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except (MechiclError, OSError) as error:
        print(printable_lines(str(error)), file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 2))
    sys.exit(0)
