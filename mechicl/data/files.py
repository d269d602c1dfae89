"""Reading characters from zips and folders, one folder a character."""

import hashlib
import io
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image
from torch import Tensor

from mechicl.data.characters import Characters, resize
from mechicl.data.download import OMNIGLOT_ZIPS
from mechicl.errors import MechiclError
from mechicl.progress import progress


@dataclass(frozen=True)
class _File:
    parts: tuple[str, ...]
    shown: str
    read: Callable[[], bytes]


def read_characters(path: Path, size: int, min_images: int) -> Characters:
    """Every character under ``path``, in an order that depends on the characters' names alone."""
    with ExitStack() as stack:
        folders: dict[tuple[str, ...], list[_File]] = defaultdict(list)
        for file in _find(path, stack):
            if _is_drawing(file.parts):
                folders[file.parts[:-1]].append(file)
        if not folders:
            raise MechiclError(
                f"--data {path} holds no PNG images: give glyphs, omniglot, or the path of Omniglot's zips or folders."
            )
        order = sorted(folders, key=lambda folder: (hashlib.sha256(_name(folder)).digest(), folder))
        digest, pixels = hashlib.sha256(), []
        with progress(f"Reading {len(order):,} characters", len(order)) as advance:
            for folder in order:
                files = sorted(folders[folder], key=lambda file: file.parts[-1])
                if len(files) < min_images:
                    raise MechiclError(
                        f"The folder of {files[0].shown} has {len(files)} images, and a class needs {min_images}: "
                        "add images, or remove the folder."
                    )
                drawings = [_decode(file) for file in files]
                digest.update(_name(folder))
                for drawing in drawings:
                    digest.update(drawing.numpy().tobytes())
                pixels.append(torch.cat([resize(drawing[None].float(), size) for drawing in drawings]).round().byte())
                advance(1)
    return Characters(torch.cat(pixels), torch.tensor([len(group) for group in pixels]), digest.hexdigest())


def _name(folder: tuple[str, ...]) -> bytes:
    """The alphabet and the character. What lies above them depends on how the data was unpacked."""
    return unicodedata.normalize("NFC", "/".join(folder[-2:])).encode(errors="replace")


def _is_drawing(parts: tuple[str, ...]) -> bool:
    return parts[-1].lower().endswith(".png") and not any(part.startswith((".", "__MACOSX")) for part in parts)


def _find(path: Path, stack: ExitStack) -> Iterator[_File]:
    if path.is_file():
        yield from _in_zip(path, stack)
        return
    # A zip beside its own unpacked folder, or beside Omniglot's "small" subsets, must not count a character twice.
    official = [_packed_or_not(path / name) for name in OMNIGLOT_ZIPS]
    if all(source.exists() for source in official):
        sources = official
    else:
        zips = sorted(file for file in path.glob("*.zip") if not file.name.startswith("."))
        unpacked = {file.with_suffix("") for file in zips}
        sources = zips + sorted(child for child in path.iterdir() if child.is_dir() and child not in unpacked)
    for source in sources:
        if source.is_file():
            yield from _in_zip(source, stack)
        else:
            yield from (_File(f.relative_to(path).parts, str(f), f.read_bytes) for f in source.rglob("*.*"))


def _packed_or_not(archive: Path) -> Path:
    return archive if archive.exists() else archive.with_suffix("")


def _in_zip(path: Path, stack: ExitStack) -> Iterator[_File]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile as error:
        raise MechiclError(f"{path} is not a whole zip file: download it again, or give its folder.") from error
    for name in archive.namelist():
        yield _File(tuple(name.split("/")), f"{path}/{name}", partial(archive.read, name))


def _decode(file: _File) -> UInt8[Tensor, "height width"]:
    try:
        with Image.open(io.BytesIO(file.read())) as image:
            if image.mode not in ("1", "L", "P", "RGB") or image.has_transparency_data:
                raise MechiclError(f"{file.shown} is 16-bit or transparent: save it as 8-bit, dark on white.")
            return torch.from_numpy(np.array(image.convert("L")))
    except (OSError, SyntaxError, zipfile.BadZipFile, zlib.error, Image.DecompressionBombError) as error:
        raise MechiclError(f"{file.shown} is not a readable image: replace or remove it.") from error
