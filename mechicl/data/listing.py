"""Listing the files of a data set, in folders and in zips."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mechicl.data.download import OMNIGLOT_ZIPS
from mechicl.errors import MechiclError

_UTF8_NAMES = 0x800
_ENCRYPTED = 0x1


@dataclass(frozen=True)
class File:
    """``parts`` is its path within the data set, and ``shown`` the one that errors give."""

    parts: tuple[str, ...]
    shown: str
    size: int
    read: Callable[[], bytes]


def list_files(path: Path, stack: ExitStack) -> Iterator[File]:
    """Leaves out what is hidden. The zips stay open until ``stack`` closes."""
    if path.is_file():
        yield from _in_zip(path, stack)
        return
    # A zip beside its own unpacked folder, or beside Omniglot's "small" subsets, must not count a character twice.
    official = [path / name if (path / name).exists() else (path / name).with_suffix("") for name in OMNIGLOT_ZIPS]
    if all(source.exists() for source in official):
        sources = official
    else:
        children = sorted(child for child in path.iterdir() if not _hidden(child.name))
        unpacked = {child.with_suffix("") for child in children if _is_zip(child)}
        sources = [child for child in children if child not in unpacked]
    for source in sources:
        yield from _in_zip(source, stack) if _is_zip(source) else _on_disk(source, path, frozenset())


def _hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _on_disk(path: Path, root: Path, above: frozenset[str]) -> Iterator[File]:
    """Follows links, except one that leads back to a folder above it."""
    if not path.is_dir():
        size = path.stat().st_size if path.exists() else 0
        yield File(path.relative_to(root).parts, str(path), size, partial(_read, str(path), path.read_bytes))
    elif (real := os.path.realpath(path)) not in above and real != os.path.realpath(root):
        for child in path.iterdir():
            if not _hidden(child.name):
                yield from _on_disk(child, root, above | {real})


def _in_zip(path: Path, stack: ExitStack) -> Iterator[File]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile as error:
        raise MechiclError(f"{path} is not a whole zip file: download it again, or give its folder.") from error
    for entry in archive.infolist():
        name = _name_of(entry)
        parts = tuple(part for part in name.split("/") if part not in ("", "."))
        if name.endswith("/") or any(map(_hidden, parts)):
            continue
        if entry.flag_bits & _ENCRYPTED:
            raise MechiclError(f"{path} has a password: unpack it, and give its folder.")
        shown = f"{path}/{name}"
        yield File(parts, shown, entry.file_size, partial(_read, shown, partial(archive.read, entry)))


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without saying so, and some Windows programs write backslashes."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAMES:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/")


def _read(shown: str, read: Callable[[], bytes]) -> bytes:
    try:
        return read()
    except NotImplementedError as error:
        raise MechiclError(f"{shown} is packed in a way that Python cannot undo: unpack the zip first.") from error
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MechiclError(f"{shown} cannot be read ({error}): replace or remove it.") from error
