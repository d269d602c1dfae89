"""From an image file of any kind to grey pixels, dark on light."""

import io
import os
import struct
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped, UInt8
from PIL import ExifTags, Image, PngImagePlugin
from torch import Tensor

from mechicl.errors import MechiclError

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jfif": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
FORMATS |= {".tif": "TIFF", ".tiff": "TIFF"}
FORMAT_NAMES = "PNG, JPEG, BMP, WebP or TIFF"
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 500 * 10**6
MAX_METADATA_BYTES = PngImagePlugin.MAX_TEXT_MEMORY
# By EXIF orientation, what turns the picture upright.
_TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))
_PILLOW_ERRORS = OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, struct.error

Grey = UInt8[Tensor, "height width"]


def read_picture(picture: Any, ink: str) -> Grey:
    """From a path, a Pillow image, or an array of bytes or of floats in [0, 1]."""
    if isinstance(picture, str | os.PathLike):
        if not (path := Path(picture).expanduser()).is_file():
            raise MechiclError(f"There is no picture {path}: check the path.")
        check_file_size(path.stat().st_size, str(path))
        return decode(path.read_bytes(), str(path), ink)[0]
    try:
        return to_grey(picture if isinstance(picture, Image.Image) else _from_array(picture), ink)[0]
    except MechiclError:
        raise
    except _PILLOW_ERRORS as error:
        raise MechiclError(f"A picture cannot be read ({error}): give a path, a Pillow image or an array.") from error


def _from_array(picture: Any) -> Image.Image:
    if isinstance(picture, Tensor):
        picture = (picture.float() if picture.is_floating_point() else picture).detach().cpu().numpy()
    array = np.asarray(picture)
    if array.ndim == 3 and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    if not (shaped and array.size and array.dtype.kind in "buif"):
        raise MechiclError(
            f"An image of {array.dtype} {list(array.shape)} does not fit: give a path, a Pillow image, or an array "
            "[height, width] of floats in [0, 1] or of bytes."
        )
    levels = _levels(array).round().astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)


def _levels(array: np.ndarray) -> Float[np.ndarray, "..."]:
    """From 0 to 255, whether the array runs to 1, to 255 or, in whole numbers, to 65,535."""
    levels = array.astype(np.float32)
    is_float = array.dtype.kind == "f"
    low, high = levels.min(), levels.max()
    # Resampling makes floats overshoot. Those that reach a little further may be either that or a very dark picture.
    white = (1 if high <= 1.5 else 255) if is_float else (1 if high <= 1 else 255 if high <= 255 else 65_535)
    slack = white / 2 if is_float else 0
    if not (-slack <= low and high <= white + slack) or (is_float and 1.5 < high < 16):
        raise MechiclError(f"An image's values run from {low:g} to {high:g}: scale them to [0, 1], or give bytes.")
    return (levels / 257 if white > 255 else levels * (255 / white)).clip(0, 255)


def check_file_size(size: int, shown: str) -> None:
    if size > MAX_FILE_BYTES:
        raise MechiclError(f"{shown} is over {MAX_FILE_BYTES // 10**6} MB, which is the limit: shrink it.")


def decode(content: bytes, shown: str, ink: str, stretch: bool = True) -> tuple[Grey, bool]:
    """As ``to_grey``. ``shown`` names the file in errors. The size is checked before any pixel is unpacked."""
    too_large = f"{shown} has more than {MAX_PIXELS:,} pixels, which is the limit: shrink it, or remove it."
    # Pillow allows 1 MB a chunk, which an editor's history often passes.
    usual = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = MAX_METADATA_BYTES
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=sorted(set(FORMATS.values())))
            if image.width * image.height <= MAX_PIXELS:
                return to_grey(image, ink, stretch)
    except Image.DecompressionBombError as error:
        raise MechiclError(too_large) from error
    except MechiclError as error:
        raise MechiclError(f"In {shown}: {error}") from error
    except _PILLOW_ERRORS as error:
        if "MAX_TEXT" in str(error):
            limit = f"{MAX_METADATA_BYTES >> 20} MiB of metadata"
            raise MechiclError(f"{shown} has over {limit}, which is the limit: save it without.") from error
        raise MechiclError(f"{shown} is not a readable image ({FORMAT_NAMES}): replace or remove it.") from error
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = usual
    raise MechiclError(too_large)


def to_grey(image: Image.Image, ink: str, stretch: bool = True) -> tuple[Grey, bool]:
    """The pixels, upright and with 255 for paper, and whether the image was light on dark and so has been inverted.

    With ``stretch``, an image of zeros and ones is black and white, as such an array is.
    """
    image = _upright(image)
    if image.mode.startswith(("I", "F")):
        raw = np.asarray(image)
        levels = raw.astype(np.float32) if raw.max() <= 1 and not stretch else _levels(raw)
        grey = _on_paper(levels, (raw != image.info.get("transparency", -1)).astype(np.float32), ink)
    elif image.has_transparency_data:
        levels, opacity = np.asarray(image.convert("RGBA").convert("LA"), dtype=np.float32).transpose(2, 0, 1)
        grey = _on_paper(levels, opacity / 255, ink)
    else:
        grey = np.array(image.convert("L"))
    if stretch and grey.max() == 1:
        grey = grey * np.uint8(255)
    inverted = ink == "light" or (ink == "auto" and _is_light_on_dark(grey))
    return torch.from_numpy(255 - grey if inverted else grey), inverted


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's ``exif_transpose`` also writes the tags back, and fails on any whose type it does not expect."""
    image.load()
    with suppress(*_PILLOW_ERRORS):
        return image.transpose(_TURNS[image.getexif()[ExifTags.Base.Orientation]])
    return image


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
