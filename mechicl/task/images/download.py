"""Fetching Omniglot into the user's cache."""

import http.client
import os
import urllib.request
from pathlib import Path

from mechicl.errors import MechiclError
from mechicl.progress import progress
from mechicl.system import locked
from mechicl.task.images.files import read_characters
from mechicl.task.images.reading import Reading

OMNIGLOT_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
OMNIGLOT_HASHES = {
    "images_background.zip": "c44d4b7fd04eb27dc8cdcb25e7b664eeb5bee2a7c33db1b6da8ab807c11a1034",
    "images_evaluation.zip": "83b0015369a4bdc6f1fdf8ee6ab2d6605b79e3b8db06313fe7a089523fc64a81",
}
"""SHA-256 of each zip's characters' names and decoded pixels, so that a mirror may pack them in its own way."""
_SECONDS_TO_WAIT = 120


def fetch_omniglot() -> Path:
    """The folder that holds both zips, downloading those that it lacks. ``MECHICL_OMNIGLOT_URL`` names a mirror."""
    folder = _folder()
    base = os.environ.get("MECHICL_OMNIGLOT_URL", OMNIGLOT_URL).rstrip("/")
    for name, expected in OMNIGLOT_HASHES.items():
        if (folder / name).exists():
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder / ".lock", _SECONDS_TO_WAIT, "downloading"):
                if not (folder / name).exists():
                    _download(f"{base}/{name}", folder / name, expected)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MechiclError(
                f"Could not download {base}/{name} into {folder} ({error}): "
                "try again, or use --data PATH for zips that you have, or --data glyphs."
            ) from error
    return folder


def has_omniglot() -> bool:
    """Whether `fetch_omniglot` has nothing to download."""
    return all((_folder() / name).exists() for name in OMNIGLOT_HASHES)


def _folder() -> Path:
    """``MECHICL_CACHE`` moves the cache."""
    return Path(os.environ.get("MECHICL_CACHE") or _user_cache()) / "omniglot"


def _user_cache() -> str:
    """Training from files must work on a host that lacks platformdirs."""
    try:
        import platformdirs
    except ImportError as error:
        raise MechiclError(
            "--data omniglot needs platformdirs to find your cache: install it, set MECHICL_CACHE, or give the "
            "folder of Omniglot's zips as --data."
        ) from error
    return platformdirs.user_cache_dir("mechicl")


def _download(url: str, target: Path, expected: str) -> None:
    partial = target.with_suffix(".part")
    try:
        with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as file:
            length = int(response.headers.get("Content-Length", 0)) or None
            with progress(f"Downloading {target.name}", length) as advance:
                while chunk := response.read(1 << 16):
                    advance(file.write(chunk))
        as_they_are = Reading(stretch=False, drop_copies=False)
        if read_characters(partial, size=1, min_images=1, ink="dark", reading=as_they_are).fingerprint != expected:
            raise ValueError("its images are not Omniglot's")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
