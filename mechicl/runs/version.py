"""The versions of the stored formats, apart from torch so that flags can be checked without it."""

from pathlib import Path

from mechicl.errors import MechiclError

FORMAT = 1
"""Of every stored file but those below. ``docs/formats.md`` describes them."""
METRICS_FORMAT = 2
"""Of whatever names metrics: a run's rows, and a sweep's summaries and tables."""


def check_format(version: int, path: Path, newest: int = FORMAT) -> None:
    if version > newest:
        raise MechiclError(f"{path} has format {version}, and this mechicl reads up to {newest}: upgrade it.")
