"""One set of stored weights, with the settings and images that belong to it. It needs no TransformerLens."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights, prefixed
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.runs.matching import check_origin, check_weights, read_matching
from mechicl.runs.storage import read_tensors
from mechicl.system import command_line

POSITION_CODE = "pos_embed.W_pos"
"""Among the weights of a saved model whose position code is no longer the sinusoids."""


@dataclass(frozen=True)
class Checkpoint:
    """``weights`` include the encoder's."""

    folder: RunFolder
    config: Config
    images: StoredImages
    weights: Weights
    notes: dict[str, Any]

    @classmethod
    def read(cls, checkpoint: str | os.PathLike[str], step: int | None) -> "Checkpoint":
        folder = RunFolder.find(checkpoint)
        _require_step(folder, step, str(checkpoint))
        weights, notes = read_tensors(file := folder.model_file if step is None else folder.snapshot_file(step))
        config, images = read_matching(folder)
        check_origin(folder, config, images, notes)
        check_weights(folder, file, weights, notes)
        weights |= {name: value.float() for name, value in weights.items() if value.dtype == torch.float16}
        return cls(folder, config, images, prefixed("encoder.", images.encoder) | weights, notes)

    @property
    def steps(self) -> int:
        """Of all the training behind the weights, with that of the runs that this one started from."""
        return int(self.notes.get("step", self.config.steps) + self.notes.get("steps_before", 0))

    @property
    def can_redraw(self) -> bool:
        """Whether its seed gives its training episodes again on a CPU. A GPU or a user's source draws others."""
        return set(self.notes.get("devices", ())) <= {"cpu"} and "episodes" not in self.folder.functions()["callbacks"]


def _require_step(folder: RunFolder, step: int | None, name: str) -> None:
    if step is None:
        if not folder.model_file.exists() and not folder.metrics_file.exists():
            resume = command_line("python", "-m", "mechicl.train", "--resume", name)
            raise MechiclError(f"{name} has no weights yet: continue it with {resume}")
    elif step not in (steps := folder.snapshot_steps()):
        choices = f"use one of {', '.join(map(str, steps))}" if steps else "it keeps none, so leave the step out"
        raise MechiclError(f"{name} has no snapshot of step {step}: {choices}.")
