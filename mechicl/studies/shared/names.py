"""Fixed sets of names."""

from enum import StrEnum


class Name(StrEnum):
    """As a key of a result it reads as its text, which is also what JSON has."""

    __repr__ = str.__repr__
