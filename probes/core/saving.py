"""Writing what a probe found as JSON. ``probes/storage.py`` reads it."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from probes.core.checks import ProbeError

FORMAT = 1

Origin = dict[str, Any]
"""The ``model``'s name, the ``seed`` of a task's prompts, and the ``generator_seed`` of a generator that was given."""


def save(path: str | os.PathLike[str], kind: str, origin: Origin, content: dict[str, Any]) -> None:
    write_json(path, {"format": FORMAT, "kind": kind, "model": None, "seed": None} | origin | content)


def write_json(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Whatever stops this, the file holds its old content or the new."""
    path = Path(path).expanduser()
    if path.suffix.lower() != ".json":
        raise ProbeError(f"Cannot save as {path.name}: end its name in .json.")
    try:
        text = json.dumps(content, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ProbeError(f"This cannot be saved as JSON ({error}): label axes with text or finite numbers.") from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path = path.resolve()
        with TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
            whole = Path(scratch, path.name)
            whole.write_text(text + "\n", encoding="utf-8")
            whole.replace(path)
    except OSError as error:
        raise ProbeError(
            f"Cannot save as {path} ({error.strerror}): give a file in a folder that you can write to."
        ) from error
