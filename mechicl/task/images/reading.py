"""The rules by which image files become classes."""

from dataclasses import dataclass

from mechicl.task.images.characters import DATA_FORMAT
from mechicl.task.images.decoding import FORMATS


@dataclass(frozen=True)
class Reading:
    """The defaults are for new data. A stored run's data is read again by the rules that it was first read by.

    Attributes:
        data_format: The number under which a run records these rules.
        suffixes: Of the files that are read.
        ink: It overrides the run's setting.
        whole_paths: Outer folders count in a class's name, and a zip is read beside folders.
        stretch: An image of zeros and ones is black and white.
        drop_copies: An image that stands in several classes stays in the first alone.
        refuse_split_classes: One class in two folders, as in ``train/cat`` and ``test/cat``, is an error.
    """

    data_format: int = DATA_FORMAT
    suffixes: tuple[str, ...] = tuple(FORMATS)
    ink: str | None = None
    whole_paths: bool = False
    stretch: bool = True
    drop_copies: bool = True
    refuse_split_classes: bool = True


NEW_DATA = Reading()
