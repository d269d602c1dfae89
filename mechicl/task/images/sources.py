"""What ``--data`` means."""

from collections.abc import Collection
from pathlib import Path

from mechicl.config import MIN_IMAGES, Config, flag_of
from mechicl.errors import MechiclError
from mechicl.task.images.characters import Characters
from mechicl.task.images.download import fetch_omniglot, has_omniglot
from mechicl.task.images.files import check_pixels, read_characters
from mechicl.task.images.glyphs import draw_glyphs
from mechicl.task.images.reading import NEW_DATA, Reading
from mechicl.task.layout import TRANSFORMS

ADAPTABLE = ("classes", "heldout_characters")
"""The settings whose defaults shrink to fit a small data set."""


def glyph_count(config: Config) -> int:
    """No more are drawn than the run can use."""
    return min(config.glyphs, config.classes + config.heldout_characters)


def is_at_hand(data: str) -> bool:
    """Whether `load_characters` would find it without a download."""
    if data == "omniglot":
        return has_omniglot()
    return data == "glyphs" or (bool(data) and Path(data).expanduser().exists())


def load_characters(config: Config, reading: Reading = NEW_DATA) -> Characters:
    """The characters that ``config.data`` names, at the configured size."""
    if config.data == "glyphs":
        check_pixels(glyph_count(config) * 20, config.image_size)
        return draw_glyphs(config.image_size, glyph_count(config))
    path = fetch_omniglot() if config.data == "omniglot" else Path(config.data).expanduser()
    if not config.data or not path.exists():
        raise MechiclError(
            f"--data {config.data} does not exist: give glyphs, omniglot, or a folder or zip with one folder a class."
        )
    least = min(config.exemplars, MIN_IMAGES)
    return read_characters(path, config.image_size, least, config.ink, reading)


def fitted(config: Config, characters: Characters, given: Collection[str]) -> tuple[Config, str]:
    """Shrinks the settings that were not ``given``, if the data is too small. Also returns a notice for the user.

    A checkpoint's weights fix the sizes of a run that starts from it.
    """
    if config.init_from:
        return config, ""
    found = len(characters.counts)
    changes = {}
    heldout = config.heldout_characters
    if config.classes > (found - heldout) * TRANSFORMS:
        if "heldout_characters" not in given and heldout > max(2, found // 5):
            changes["heldout_characters"] = heldout = max(2, found // 5)
        if "classes" not in given and config.classes > (found - heldout) * TRANSFORMS > 0:
            changes["classes"] = (found - heldout) * TRANSFORMS
    flags = " and ".join(f"{flag_of(name)} {value}" for name, value in changes.items())
    notices = []
    if changes:
        notices.append(f"The data has {found:,} characters (folders), too few for the defaults, so this uses {flags}.")
    if "classes" in changes and found - heldout > 1:
        notices.append(f"Each rotation and flip is a class; --classes {found - heldout} would keep them upright.")
    if "exemplars" not in given and characters.counts.max() > config.exemplars:
        notices.append(f"Only the first {config.exemplars} images of a class are used; --exemplars raises that.")
    return config.override(changes), " ".join(notices)
