"""The error that users see."""

import difflib
from collections.abc import Iterable


class MechiclError(ValueError):
    """A problem that the user can fix. The message is one line that names the cause and the fix."""

    exit_status = 2


def nearest(word: str, known: Iterable[str]) -> str:
    """What a mistyped name most likely meant."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]
