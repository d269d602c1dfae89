"""Where the shipped checkpoints are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# The wheel carries the checkpoints inside the package, and a clone beside it.
SHIPPED = _PACKAGE / "checkpoints" if (_PACKAGE / "checkpoints").is_dir() else _PACKAGE.parent / "checkpoints"


def shipped_names() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED.glob("*/config.json"))
