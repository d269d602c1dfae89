"""Checking that the files in a folder are those of one run, as far as they record it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mechicl.config import CHECKPOINTS, Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights
from mechicl.runs import upgrade
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.runs.storage import read_some

# Where the data lies decides nothing, and changes when it is moved.
_PATHS = ("data", *CHECKPOINTS)


def origin(config: Config, images: StoredImages) -> dict[str, Any]:
    """The notes by which weights and states say which run they belong to."""
    return {"config": asdict(config), "images": images.identity}


def read_matching(folder: RunFolder) -> tuple[Config, StoredImages]:
    """The run's settings and images, checked against its state and its first snapshot where it has them."""
    config = folder.read_config()
    images = folder.read_images()
    encoder, notes = read_some(folder.state_file, "network.encoder.")
    check_origin(folder, config, images, notes)
    if config.joint:
        encoder = read_some(folder.snapshot_file(0), "encoder.")[0]
    if upgrade.has_other_encoder(notes, encoder, images.encoder):
        raise _mixed(folder.images_file)
    return config, images


def check_origin(folder: RunFolder, config: Config, images: StoredImages, notes: dict[str, Any]) -> None:
    for name, value in notes.get("config", {}).items():
        if name not in _PATHS and getattr(config, name) != value:
            raise MechiclError(
                f"{folder.config_file} was edited, or is not that of the weights beside it: set {name} back to "
                f"{value!r}, or train into a new --out."
            )
    if "images" in notes and notes["images"] != images.identity:
        raise _mixed(folder.images_file)


def check_weights(folder: RunFolder, path: Path, weights: Weights, notes: dict[str, Any]) -> None:
    """Weights of the state's step must be the state's."""
    table, state = read_some(folder.state_file, "network.transformer.W_E")
    if table and state.get("step") == notes.get("step") and not table[""].equal(weights["embed.W_E"]):
        raise _mixed(path)


def _mixed(path: Path) -> MechiclError:
    return MechiclError(f"{path} belongs to another run than the files beside it: restore the folder from a copy.")
