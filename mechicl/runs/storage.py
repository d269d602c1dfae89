"""Files that are written whole or not at all, and read without unpickling."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.runs.version import FORMAT, check_format

PARTIAL = ".partial"


def write_bytes(path: Path, content: bytes) -> None:
    """Whatever stops this, ``path`` holds either its old content or the new."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise MechiclError(f"Could not write {path} ({error.strerror}): free some space or check access.") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, (json.dumps({"format": FORMAT} | content, indent=2) + "\n").encode())


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise _damaged(path) from error
    return _versioned(content, path, newest)


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
    tensors = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    header = {"format": FORMAT, "notes": notes, "sha256": digest_of(tensors, notes)}
    write_bytes(path, safetensors.torch.save(tensors, {"mechicl": json.dumps(header)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the notes stored with them, both checked against the file's digest."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["mechicl"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error
    if _versioned(header, path).get("sha256") != digest_of(tensors, header.get("notes")):
        raise _damaged(path)
    return tensors, header["notes"]


def read_some(path: Path, prefix: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The notes, and the tensors whose names start so, unchecked. A missing or damaged file gives nothing."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            notes = json.loads(file.metadata()["mechicl"])["notes"]
            return {
                name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)
            }, notes
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError):
        return {}, {}


def digest_of(tensors: dict[str, Tensor], notes: object) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name}{list(value.shape)}{value.dtype}".encode())
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()


def _versioned(content: Any, path: Path, newest: int = FORMAT) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise _damaged(path)
    check_format(content["format"], path, newest)
    return content


def _damaged(path: Path) -> MechiclError:
    if not path.exists():
        return MechiclError(f"{path} is missing: restore it from a copy, or train again.")
    return MechiclError(f"{path} is truncated, altered or not mechicl's: restore it from a copy, or train again.")
