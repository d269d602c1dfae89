"""From an image file of any kind to grey pixels, dark on light."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped, UInt8
from PIL import Image, ImageOps
from torch import Tensor

from mechicl.errors import MechiclError

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jfif": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
FORMAT_NAMES = "PNG, JPEG, BMP or WebP"
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 500 * 10**6

Grey = UInt8[Tensor, "height width"]


def read_picture(picture: Any, ink: str) -> Grey:
    """From a path, a Pillow image, or an array of bytes or of floats in [0, 1]."""
    if isinstance(picture, str | os.PathLike):
        if not (path := Path(picture).expanduser()).is_file():
            raise MechiclError(f"There is no picture {path}: check the path.")
        check_file_size(path.stat().st_size, str(path))
        return decode(path.read_bytes(), str(path), ink)[0]
    if not isinstance(picture, Image.Image):
        array = np.asarray(picture.detach().cpu() if isinstance(picture, Tensor) else picture)
        numeric = array.dtype.kind in "buif" and array.size > 0
        levels = array * 255.0 if numeric and (array.dtype.kind == "f" or array.max() <= 1) else array
        shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
        if not (numeric and shaped and levels.min() > -0.5 and levels.max() < 255.5):
            raise MechiclError(
                f"An image of {array.dtype} {list(array.shape)} does not fit: give a path, a Pillow image, or an array "
                "[height, width] of floats in [0, 1] or of bytes."
            )
        picture = Image.fromarray(levels.round().astype(np.uint8))
    return to_grey(picture, ink)[0]


def check_file_size(size: int, shown: str) -> None:
    if size > MAX_FILE_BYTES:
        raise MechiclError(f"{shown} is over {MAX_FILE_BYTES // 10**6} MB, which is the limit: shrink it.")


def decode(content: bytes, shown: str, ink: str) -> tuple[Grey, bool]:
    """As ``to_grey``. ``shown`` names the file in errors. The size is checked before any pixel is unpacked."""
    too_large = f"{shown} has more than {MAX_PIXELS:,} pixels, which is the limit: shrink it, or remove it."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=sorted(set(FORMATS.values())))
        if image.width * image.height <= MAX_PIXELS:
            return to_grey(image, ink)
    except Image.DecompressionBombError as error:
        raise MechiclError(too_large) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise MechiclError(f"{shown} is not a readable image ({FORMAT_NAMES}): replace or remove it.") from error
    raise MechiclError(too_large)


def to_grey(image: Image.Image, ink: str) -> tuple[Grey, bool]:
    """The pixels, upright and with 255 for paper, and whether the image was light on dark and so has been inverted."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):
        grey = _from_16_bits(image, ink)
    elif image.has_transparency_data:
        levels, opacity = np.asarray(image.convert("RGBA").convert("LA"), dtype=np.float32).transpose(2, 0, 1)
        grey = _on_paper(levels, opacity / 255, ink)
    else:
        grey = np.array(image.convert("L"))
    inverted = ink == "light" or (ink == "auto" and _is_light_on_dark(grey))
    return torch.from_numpy(255 - grey if inverted else grey), inverted


def _from_16_bits(image: Image.Image, ink: str) -> UInt8[np.ndarray, "height width"]:
    """Pillow's own conversion clips at 255. Some programs do store 8-bit levels in 16 bits, and those stay."""
    raw = np.asarray(image)
    levels = raw.astype(np.float32) / (257 if raw.max() > 255 else 1)
    return _on_paper(levels.clip(0, 255), (raw != image.info.get("transparency", -1)).astype(np.float32), ink)


def _on_paper(
    levels: Float[np.ndarray, "height width"], opacity: Float[np.ndarray, "height width"], ink: str
) -> UInt8[np.ndarray, "height width"]:
    """What is clear becomes white, unless that would hide the drawing or frame it."""
    light = levels[opacity >= opacity.max() / 2] > 127
    if light.all() or not light.any():
        contrasting = not light.any()
    else:
        contrasting = _border(opacity).mean() < 0.5 or light.mean() > 0.5
    white = {"dark": True, "light": False}.get(ink, contrasting)
    return (levels * opacity + (255 if white else 0) * (1 - opacity)).round().astype(np.uint8)


def _is_light_on_dark(grey: UInt8[np.ndarray, "height width"]) -> bool:
    """Paper is the side that most of the image and of its border are on. An image and its negative get the same."""
    low, high = int(grey.min()), int(grey.max())
    dark = grey <= ((low + high) // 2 if low < high else 127)
    return bool(dark.mean() + _border(dark).mean() > 1)


def _border(image: Shaped[np.ndarray, "height width"]) -> Shaped[np.ndarray, " pixel"]:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
