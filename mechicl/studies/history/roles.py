"""What a training episode asks of a label."""

from mechicl.studies.shared.names import Name


class Role(Name):
    """A label's part in a training episode."""

    COPIED = "copied"
    """It is the answer, and the context shows it."""
    RECALLED = "recalled"
    """It is the answer, and the context does not show it."""
    DISTRACTOR = "distractor"
    """The context shows it, and it is not the answer."""
    ABSENT = "absent"
