"""The version of the stored formats, apart from torch so that flags can be checked without it."""

from pathlib import Path

from mechicl.errors import MechiclError

FORMAT = 1
"""The version of every stored file. ``docs/formats.md`` describes them."""


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise MechiclError(f"{path} has format {version}, and this mechicl reads up to {FORMAT}: upgrade it.")
