"""Reading the small files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from mechicl.errors import MechiclError

_MAX_CHARACTERS = 1_000_000


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = "put text in quotes, and paths with backslashes in single ones"
        raise MechiclError(f"{path} is not valid TOML ({error}): write key = value, and {hint}.") from error


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise MechiclError(f"Cannot read {path} ({error.strerror}): check the path.") from error
    except UnicodeError as error:
        raise MechiclError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    if len(text) > _MAX_CHARACTERS:
        raise MechiclError(f"{path} has over {_MAX_CHARACTERS:,} characters, which is the limit: give the right file.")
    return text
