"""The versions of the stored formats, apart from torch so that flags can be checked without it."""

import platform
from importlib.metadata import version as installed
from pathlib import Path

import mechicl
from mechicl.errors import MechiclError

FORMAT = 1
"""Of every stored file but those below. ``docs/formats.md`` describes them."""
METRICS_FORMAT = 2
"""Of whatever names metrics: a run's rows, and a sweep's summaries and tables."""


def versions() -> dict[str, str]:
    """Of what decides a run's last bits."""
    libraries = {name: installed(name) for name in ("torch", "numpy", "pillow")}
    return {"mechicl": mechicl.__version__, "python": platform.python_version(), **libraries}


def check_format(version: int, path: Path, newest: int = FORMAT) -> None:
    if version > newest:
        raise MechiclError(f"{path} has format {version}, and this mechicl reads up to {newest}: upgrade it.")
