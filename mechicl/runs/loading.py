"""Opening a checkpoint as a hooked model."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from mechicl.config import Config
from mechicl.devices import resolve_device
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights
from mechicl.model.haiku import from_haiku
from mechicl.model.hooked import HookedModel
from mechicl.model.recurrent import RecurrentModel
from mechicl.runs.checkpoint import POSITION_CODE, Checkpoint
from mechicl.runs.folder import check_names_a_checkpoint
from mechicl.runs.images import StoredImages
from mechicl.task.images.sources import load_characters
from mechicl.task.sampler import Sampler


@torch.inference_mode(False)
def load(
    checkpoint: str | os.PathLike[str],
    *,
    step: int | None = None,
    device: str | torch.device = "cpu",
    data: str | os.PathLike[str] | None = None,
    clamps: bool = True,
    fold_ln: bool = False,
    center_writing_weights: bool = False,
    center_unembed: bool = False,
    fold_value_biases: bool = False,
) -> HookedModel:
    """Opens a trained model, in evaluation mode. Nothing is unpickled.

    The last four arguments are TransformerLens's weight processing, which its tutorials assume.

    Args:
        checkpoint: A shipped checkpoint's name, a run's folder, or the authors' Haiku weights in a ``.npz`` file.
        step: The step of one of the run's snapshots. By default, its last weights.
        device: Where to put the model, such as ``cpu``, ``cuda`` or ``auto``.
        data: The data set that it was trained on, as for ``--data``. ``model.pixels`` and edits to the encoder need it.
        clamps: Whether the clamps that the run trained with still hold. A run that had a function as a clamp opens only
            with ``False``, since a folder holds no code.
        fold_ln: Fold each LayerNorm's gain and bias into the layers that read it.
        center_writing_weights: Give all that writes to the residual stream a mean of zero.
        center_unembed: Give the logits a mean of zero.
        fold_value_biases: Fold the heads' value biases into their output bias.

    Returns:
        A `HookedModel`. A recurrent run gives a model that takes tokens and images too, but has no hooks.

    Examples:
        >>> mechicl.load("omniglot-zipf", fold_ln=True).cfg.n_layers
        12
    """
    target = resolve_device(device)
    model = _open(checkpoint, step, data, clamps)
    if any(steps := (fold_ln, center_writing_weights, center_unembed, fold_value_biases)):
        model.process_weights_(*steps)
    return model.to(target)


def _open(
    checkpoint: str | os.PathLike[str], step: int | None, data: str | os.PathLike[str] | None, clamps: bool
) -> HookedModel:
    check_names_a_checkpoint(checkpoint)
    name = str(checkpoint)
    path = Path(checkpoint).expanduser()
    if path.suffix == ".npz" and path.is_file():
        if step is not None or data is not None:
            raise MechiclError(
                f"{name} is one set of weights without a record of its classes: leave out step and data."
            )
        return build(*from_haiku(_read_npz(path), name), name)
    stored = Checkpoint.read(checkpoint, step)
    if not clamps:
        stored = replace(stored, config=replace(stored.config, clamp=""))
    elif points := stored.folder.functions()["clamps"]:
        raise MechiclError(
            f"{name} trained with functions as clamps on {', '.join(points)}, and is another model without them. A "
            "folder holds no code: open it with clamps=False (--no-clamps) and put them back with model.add_clamp, or "
            "give them to mechicl.train_model(..., resume=True), which keeps named clamps too."
        )
    if data is not None:
        characters = load_characters(replace(stored.config, data=str(data)), stored.folder.reading())
        if characters.fingerprint != stored.images.fingerprint:
            raise MechiclError(
                f"{data} is not the data that {name} was trained on, which was {stored.config.data}: give that."
            )
        stored = replace(stored, images=replace(stored.images, characters=characters))
    return model_of(stored, name)


def model_of(stored: Checkpoint, name: str) -> HookedModel:
    weights = {key: value for key, value in stored.weights.items() if key != POSITION_CODE}
    model = assemble(weights, stored.config, stored.images, name)
    model.steps_trained = stored.steps
    model.data_format = stored.folder.reading().data_format
    model.embed.centred = stored.notes.get("centred", False)
    if POSITION_CODE in stored.weights:
        model._position_code.copy_(stored.weights[POSITION_CODE])
    return model


def assemble(weights: Weights, config: Config, images: StoredImages, name: str) -> HookedModel:
    model = build(weights, config, name)
    layout = images.layout(config)
    if (layout.classes, layout.labels) != (len(images.counts), model.cfg.d_vocab):
        raise MechiclError(f"The files of {name} disagree about its classes: restore its config.json from a copy.")
    model.attach_images(
        Sampler(layout, images.counts, config), images.embeddings, images.bank(config), images.fingerprint
    )
    model.data_format = images.data_format
    return model


def _read_npz(path: Path) -> Weights:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: torch.from_numpy(file[name]).float() for name in file}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise MechiclError(f"{path} is not a whole .npz file of numeric arrays: save it with numpy.savez.") from error


def build(weights: Weights, config: Config, name: str) -> HookedModel:
    try:
        if config.architecture != "transformer":
            return cast(HookedModel, RecurrentModel(weights, config, name))
        return HookedModel(weights, config, name)
    except (RuntimeError, KeyError) as error:
        raise MechiclError(
            f"The weights of {name} do not fit its config of {config.layers} layers: restore it from a copy."
        ) from error
