"""What ``--data`` means."""

from pathlib import Path

from mechicl.config import MIN_IMAGES, Config
from mechicl.data.characters import Characters
from mechicl.data.download import fetch_omniglot
from mechicl.data.files import read_characters
from mechicl.data.glyphs import draw_glyphs
from mechicl.errors import MechiclError


def glyph_count(config: Config) -> int:
    """No more are drawn than the run can use."""
    return min(config.glyphs, config.classes + config.heldout_characters)


def load_characters(config: Config) -> Characters:
    """The characters that ``config.data`` names, at the configured size."""
    if config.data == "glyphs":
        return draw_glyphs(config.image_size, glyph_count(config))
    path = fetch_omniglot() if config.data == "omniglot" else Path(config.data).expanduser()
    if not config.data or not path.exists():
        raise MechiclError(
            f"--data {config.data} does not exist: give glyphs, omniglot, or the path of Omniglot's zips or folders."
        )
    return read_characters(path, config.image_size, min(config.exemplars, MIN_IMAGES))
