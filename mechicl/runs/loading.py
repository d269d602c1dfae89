"""Opening a checkpoint as a hooked model."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from mechicl.config import Config
from mechicl.data.sources import load_characters
from mechicl.devices import resolve_device
from mechicl.episodes.sampler import Sampler
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights, prefixed
from mechicl.model.haiku import from_haiku
from mechicl.model.hooked import HookedModel
from mechicl.model.recurrent import RecurrentModel
from mechicl.runs.folder import RunFolder
from mechicl.runs.matching import check_origin, check_weights, read_matching
from mechicl.runs.storage import read_tensors
from mechicl.system import command_line


@torch.inference_mode(False)
def load(
    checkpoint: str | os.PathLike[str],
    *,
    step: int | None = None,
    device: str | torch.device = "cpu",
    data: str | os.PathLike[str] | None = None,
    fold_ln: bool = False,
    center_writing_weights: bool = False,
    center_unembed: bool = False,
    fold_value_biases: bool = False,
) -> HookedModel:
    """A shipped checkpoint by name, a run folder, or the authors' Haiku weights in a ``.npz``, in evaluation mode.

    ``step`` opens a run's snapshot. ``data`` names the data set that it was trained on, as ``--data`` does, for
    ``model.pixels`` and for edits to the encoder. The last four arguments are TransformerLens's weight processing,
    which its tutorials assume. Nothing is unpickled. A recurrent run takes tokens and images too, but has no hooks.
    """
    target, model = resolve_device(device), _open(checkpoint, step, data)
    if any(steps := (fold_ln, center_writing_weights, center_unembed, fold_value_biases)):
        model.process_weights_(*steps)
    return model.to(target)


def _open(checkpoint: str | os.PathLike[str], step: int | None, data: str | os.PathLike[str] | None) -> HookedModel:
    name, path = str(checkpoint), Path(checkpoint).expanduser()
    if path.suffix == ".npz" and path.is_file():
        if step is not None or data is not None:
            raise MechiclError(
                f"{name} is one set of weights without a record of its classes: leave out step and data."
            )
        return _build(*from_haiku(_read_npz(path), name), name)
    folder = RunFolder.find(checkpoint)
    weights, notes = read_tensors(file := _weights_file(folder, step, name))
    config, images = read_matching(folder)
    check_origin(folder, config, images, notes)
    check_weights(folder, file, weights, notes)
    model = _build(prefixed("encoder.", images.encoder) | weights, config, name)
    layout = images.layout(config)
    if (layout.classes, layout.labels) != (len(images.counts), model.cfg.d_vocab):
        raise MechiclError(f"The files of {name} disagree about its classes: restore its config.json from a copy.")
    if data is not None:
        characters = load_characters(replace(config, data=str(data)), folder.data_format())
        if characters.fingerprint != images.fingerprint:
            raise MechiclError(
                f"{data} is not the data that {name} was trained on, which was {config.data}: give that."
            )
        images = replace(images, characters=characters)
    model.attach_images(
        Sampler(layout, images.counts, config), images.embeddings, images.bank(config), images.fingerprint
    )
    return model


def _read_npz(path: Path) -> Weights:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: torch.from_numpy(file[name]).float() for name in file}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise MechiclError(f"{path} is not a whole .npz file of numeric arrays: save it with numpy.savez.") from error


def _weights_file(folder: RunFolder, step: int | None, name: str) -> Path:
    if step is None:
        if not folder.model_file.exists() and not folder.metrics_file.exists():
            resume = command_line("python", "-m", "mechicl.train", "--resume", name)
            raise MechiclError(f"{name} has no weights yet: continue it with {resume}")
        return folder.model_file
    if step not in (steps := folder.snapshot_steps()):
        choices = f"use one of {', '.join(map(str, steps))}" if steps else "it keeps none, so leave the step out"
        raise MechiclError(f"{name} has no snapshot of step {step}: {choices}.")
    return folder.snapshot_file(step)


def _build(weights: Weights, config: Config, name: str) -> HookedModel:
    try:
        if config.architecture != "transformer":
            return cast(HookedModel, RecurrentModel(weights, config, name))
        return HookedModel(weights, config, name)
    except (RuntimeError, KeyError) as error:
        raise MechiclError(
            f"The weights of {name} do not fit the paper's model with {config.layers} layers: restore it from a copy."
        ) from error
