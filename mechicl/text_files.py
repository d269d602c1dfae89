"""Reading the small files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from mechicl.errors import MechiclError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = "put text in quotes, and paths with backslashes in single ones"
        raise MechiclError(f"{path} is not valid TOML ({error}): write key = value, and {hint}.") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MechiclError(f"Cannot read {path} ({error.strerror}): check the path.") from error
    except UnicodeError as error:
        raise MechiclError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
