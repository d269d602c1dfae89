"""Reading characters from image files, one folder a character."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import torch

from mechicl.errors import MechiclError
from mechicl.progress import progress, say
from mechicl.task.images.characters import Characters, resize
from mechicl.task.images.copies import without_copies
from mechicl.task.images.decoding import FORMAT_NAMES, check_file_size, decode
from mechicl.task.images.listing import File, list_files
from mechicl.task.images.reading import NEW_DATA, Reading

MAX_TOTAL_BYTES = 50 * 10**9
MAX_TOTAL_PIXELS = 16 * 10**9
_OTHER_IMAGES = (".gif", ".heic", ".avif", ".svg", ".pgm", ".ppm")
_SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation")

Folders = dict[tuple[str, ...], list[File]]


def check_pixels(images: int, size: int) -> None:
    if images * size**2 > MAX_TOTAL_PIXELS:
        raise MechiclError(
            f"{images:,} images of {size} × {size} pass the limit of {MAX_TOTAL_PIXELS:,} pixels in memory: lower "
            "--image-size, or use fewer."
        )


def read_characters(path: Path, size: int, min_images: int, ink: str, reading: Reading = NEW_DATA) -> Characters:
    """Every character under ``path``, in an order that depends on the characters' names alone."""
    ink = reading.ink or ink
    with ExitStack() as stack:
        files = list_files(path, stack, reading.suffixes, reading.whole_paths)
        folders = _by_folder(files, path, reading.suffixes)
        if not reading.whole_paths:
            folders = _classes_of(folders, path)
        order = sorted(folders, key=lambda folder: (hashlib.sha256(_name(folder)).digest(), folder))
        _check_counts([folders[folder] for folder in order], min_images)
        _check_split_classes(folders, reading.refuse_split_classes)
        digest = hashlib.sha256()
        pixels = []
        contents = []
        inverted = 0
        counts = torch.tensor([len(folders[folder]) for folder in order])
        check_pixels(int(counts.sum()), size)
        with progress(f"Reading {counts.sum().item():,} images in {len(order):,} folders", len(order)) as advance:
            for folder in order:
                digest.update(_name(folder))
                for file in _in_order(folders[folder], reading):
                    drawing, was_light = decode(file.read(), file.shown, ink, reading.stretch)
                    digest.update(content := drawing.numpy().tobytes())
                    contents.append((drawing.shape, hashlib.sha256(content).digest()))
                    pixels.append(resize(drawing[None].float(), size).round().byte())
                    inverted += was_light
                advance(1)
    if inverted and ink == "auto":
        mixed = "If all have the same ink, that is a wrong guess: give --ink dark or --ink light."
        advice = mixed if inverted < len(pixels) else "--ink dark would leave them."
        say(f"Inverted {inverted:,} of {len(pixels):,} images, which look light on dark. {advice}")
    names = tuple(unicodedata.normalize("NFC", "/".join(folder)) for folder in order)
    characters = Characters(torch.cat(pixels), counts, digest.hexdigest(), names, reading.data_format)
    return without_copies(characters, contents, min_images, reading.drop_copies)


def _in_order(files: list[File], reading: Reading) -> list[File]:
    return sorted(files, key=lambda file: file.parts if reading.whole_paths else _name(file.parts[-1:]))


def _by_folder(files: Iterable[File], path: Path, suffixes: tuple[str, ...]) -> Folders:
    folders: Folders = defaultdict(list)
    total = 0
    others = []
    for file in files:
        if (name := file.parts[-1].lower()).endswith(_OTHER_IMAGES):
            others.append(file.shown)
        if not name.endswith(suffixes):
            continue
        check_file_size(file.size, file.shown)
        if (total := total + file.size) > MAX_TOTAL_BYTES:
            raise MechiclError(f"{path} unpacks to over {MAX_TOTAL_BYTES // 10**9} GB, which is the limit: shrink it.")
        folders[file.parts[:-1]].append(file)
    if not folders:
        raise MechiclError(
            f"--data {path} holds no {FORMAT_NAMES} images: give glyphs, omniglot, or a folder or zip that has "
            "one folder of images for each class."
        )
    if others:
        say(f"Skipped {len(others):,} images that are not {FORMAT_NAMES}, such as {others[0]}.")
    return folders


def _classes_of(folders: Folders, path: Path) -> Folders:
    """Drops the folders that wrap all classes, so that a folder and its zip agree, and any images that lie in them."""
    if len(folders) == 1:
        raise MechiclError(f"All images of --data {path} are in one folder: put each class in a folder of its own.")
    while True:
        depth = len(os.path.commonprefix(list(folders)))  # noqa: RUF071 (tuples, so part by part)
        folders = {folder[depth:]: files for folder, files in folders.items()}
        if () not in folders or len(folders) == 1:
            return folders
        strays = folders.pop(())
        say(f"Skipped {len(strays):,} images that lie outside the classes' folders, such as {strays[0].shown}.")


def _check_split_classes(folders: Folders, refuse: bool) -> None:
    """One class in two folders could be both trained on and held out."""
    seen: dict[tuple[str, ...], tuple[str, ...]] = {}
    for folder in sorted(folders):
        # A folder with no other name, such as train, is a class of that name.
        name = tuple(part for part in folder if part.lower() not in _SPLITS) or folder
        twin = seen.setdefault(name, folder)
        other = next((folder[:depth] for depth in range(1, len(folder)) if folder[:depth] in folders), twin)
        if other == folder:
            continue
        pair = f"{'/'.join(other)} and {'/'.join(folder)}"
        if refuse:
            raise MechiclError(
                f"{pair} would count as two classes, so one could be held out while the other is trained on: give "
                "--data one split, or merge the two folders. If they show different things, move or rename one."
            )
        say(f"Warning: {pair} count as two classes. A stored run read them so, and may have held out what it knows.")
        return


def _check_counts(classes: list[list[File]], least: int) -> None:
    if short := [files for files in classes if len(files) < least]:
        others = f" (as do {len(short) - 1:,} other folders)" if len(short) > 1 else ""
        raise MechiclError(
            f"The class {Path(short[0][0].shown).parent} has too few images{others}: it has {len(short[0])}, and needs "
            f"{least}. Add images, remove the folder, or train on one image a class with --exemplars 1."
        )


def _name(parts: tuple[str, ...]) -> bytes:
    """For a folder, its alphabet and character. What lies above them depends on how the data was unpacked."""
    return unicodedata.normalize("NFC", "/".join(parts[-2:])).encode(errors="replace")
