"""The error that users see."""


class MechiclError(ValueError):
    """A problem that the user can fix. The message is one line that names the cause and the fix."""

    exit_status = 2
