"""The error that users see."""

import difflib
from collections.abc import Collection


class MechiclError(ValueError):
    """A problem that the user can fix. The message is one line that names the cause and the fix."""

    exit_status = 2


def nearest(word: str, known: Collection[str]) -> str:
    """What a mistyped name most likely meant."""
    abbreviated = [name for name in known if len(word) > 1 and word == "".join(part[:1] for part in name.split("_"))]
    return (abbreviated or difflib.get_close_matches(word, list(known), n=1, cutoff=0))[0]
