"""Listing the files of a data set, in folders and in zips."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mechicl.errors import MechiclError
from mechicl.progress import say

OMNIGLOT_ZIPS = ("images_background.zip", "images_evaluation.zip")
_UTF8_NAMES = 0x800
_ENCRYPTED = 0x1


@dataclass(frozen=True)
class File:
    """``parts`` is its path within the data set, and ``shown`` the one that errors give."""

    parts: tuple[str, ...]
    shown: str
    size: int
    read: Callable[[], bytes]


def list_files(path: Path, stack: ExitStack, suffixes: tuple[str, ...], whole_paths: bool) -> Iterator[File]:
    """Leaves out what is hidden. The zips stay open until ``stack`` closes.

    The zips in a folder are read only if nothing is unpacked there, since they may be backups. Each counts as a folder
    of its name. With ``whole_paths``, a zip hides the folder of its name, and all else is merged.
    """
    if path.is_file():
        if not _is_zip(path) and not zipfile.is_zipfile(path):
            fix = "unpack it, and give its folder" if tarfile.is_tarfile(path) else "give a folder of images a class"
            raise MechiclError(f"--data {path} is neither a folder nor a zip, which are all that is read: {fix}.")
        if path.suffix.lower() == ".npz":
            raise MechiclError(f"--data {path} holds arrays, which are not read: save a folder of images a class.")
        yield from _in_zip(path, stack)
        return
    # A zip beside its own unpacked folder, or beside Omniglot's "small" subsets, must not count a character twice.
    official = [path / name if (path / name).exists() else (path / name).with_suffix("") for name in OMNIGLOT_ZIPS]
    children = sorted(child for child in path.iterdir() if not _hidden(child.name))
    zips = [child for child in children if _is_zip(child)]
    if (is_omniglot := all(source.exists() for source in official)) or whole_paths:
        unpacked = {archive.with_suffix("") for archive in zips}
        for source in official if is_omniglot else [child for child in children if child not in unpacked]:
            yield from _in_zip(source, stack) if _is_zip(source) else _on_disk(source, path, frozenset())
        return
    files = [file for child in children if child not in zips for file in _on_disk(child, path, frozenset())]
    yield from files
    if not any(len(file.parts) > 1 and file.parts[-1].lower().endswith(suffixes) for file in files):
        for archive in zips:
            for file in _in_zip(archive, stack):
                yield file if file.parts[0] == archive.stem else replace(file, parts=(archive.stem, *file.parts))
    elif zips:
        say(f"Skipped {len(zips):,} zips beside the folders of images, such as {zips[0]}. Unpack any that belong.")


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
