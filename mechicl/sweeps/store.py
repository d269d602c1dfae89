"""A sweep's folder: its runs, and the inputs that they share."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mechicl.config import NAMED_SOURCES, Config
from mechicl.errors import MechiclError
from mechicl.runs import upgrade
from mechicl.runs.folder import RunFolder
from mechicl.runs.storage import read_json, read_tensors, write_json, write_tensors
from mechicl.runs.version import METRICS_FORMAT
from mechicl.sweeps.plan import key_of
from mechicl.system import locked
from mechicl.task.images.characters import Characters
from mechicl.task.images.sources import glyph_count, is_at_hand, load_characters
from mechicl.training.inputs import RunInputs, characters_for
from mechicl.training.settings import SCHEDULE

_SECONDS_TO_PREPARE = 2 * 3600
# What a stage does not depend on. A setting that is missing here costs time, but cannot mix up two runs' inputs.
_AFTER_IMAGES = (
    "p_bursty",
    "alpha",
    "labels_per_class",
    "supports",
    "cycle_ranks",
    "p_repeat",
    "p_relabel",
    "architecture",
    "match_parameters",
    "layers",
    "heads",
    "mlp_width",
    "pairs",
    "norm_episodes",
    "label_scale",
    "final_gain",
    "copy_output",
    "tie_output",
    "freeze",
    "weight_decay",
    "decay_on",
    "reset_labels_every",
    "reset_labels_share",
    "clamp",
    *SCHEDULE,
)
_AFTER_ENCODER = (*_AFTER_IMAGES, "classes", "ranking_seed", "noise_draws")
_AFTER_READING = (
    *_AFTER_ENCODER,
    "heldout_characters",
    "noise",
    "invert",
    "encoder_steps",
    "encoder_channels",
    "joint",
    "init",
    "seed",
    "d_model",
    "init_step",
)


@dataclass(frozen=True)
class Store:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def folder(self, key: str) -> RunFolder:
        return RunFolder(self.path / "runs" / key)

    def summary_file(self, key: str) -> Path:
        """Written last, so a run is finished when this exists."""
        return self.folder(key).path / "summary.json"

    def error_file(self, key: str) -> Path:
        return self.logs / f"{key}.error"

    def summary(self, key: str) -> dict[str, Any] | None:
        path = self.summary_file(key)
        return upgrade.summary(read_json(path, METRICS_FORMAT)) if path.exists() else None

    def step(self, key: str) -> int:
        """How far a run has come, by its last row of metrics."""
        try:
            return int(self.folder(key).read_metrics()[-1]["step"])
        except (OSError, IndexError, KeyError, MechiclError):
            return 0

    def create(self) -> None:
        if RunFolder(self.path).config_file.exists():
            raise MechiclError(f"{self.path} is the folder of one run: give the sweep another --out.")
        try:
            for name in ("runs", "inputs", "logs"):
                (self.path / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MechiclError(f"Cannot write to {self.path} ({error.strerror}): choose another --out.") from error

    def pin_source(self, config: Config) -> None:
        """Runs are known by their settings, which hold only the name of a checkpoint that they borrow from."""
        if not (name := config.init_from or config.encoder):
            return
        folder = RunFolder.find(name)
        weights = folder.model_file if config.init_step < 0 else folder.snapshot_file(config.init_step)
        with (weights if config.init_from else folder.images_file).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        source = Config(init_from=config.init_from, init_step=config.init_step, encoder=config.encoder)
        if not (path := self.path / "inputs" / f"source-{key_of(source)}.json").exists():
            write_json(path, {"sha256": digest})
        if read_json(path)["sha256"] != digest:
            raise MechiclError(
                f"{name} has changed since the sweep in {self.path} began with it, and its runs would mix the two: "
                "give another --out, or save the new model under another name."
            )

    def characters_file(self, config: Config) -> Path:
        return self._input("characters", config, _AFTER_READING)

    def characters(self, config: Config) -> Characters:
        """Makes the sweep's folder once the data has been read, so that bad data leaves none behind."""
        if not (path := self.characters_file(config)).exists():
            found = characters_for(config)
            self.create()
            tensors = {"pixels": found.pixels, "counts": found.counts}
            facts = {"fingerprint": found.fingerprint, "data_format": found.data_format}
            _made(path, lambda path: write_tensors(path, tensors, facts))
        tensors, notes = read_tensors(path)
        data_format = upgrade.data_formats_of_characters(notes)[0]
        return Characters(tensors["pixels"], tensors["counts"], notes["fingerprint"], (), data_format)

    def require_same_data(self, config: Config) -> None:
        """Runs are known by their settings, which hold only the path of the data. It need not be there any longer."""
        path = self.characters_file(config)
        if config.data in NAMED_SOURCES or not path.exists() or not is_at_hand(config.data):
            return
        notes = read_tensors(path)[1]
        readings = map(upgrade.reading, upgrade.data_formats_of_characters(notes))
        if not any(load_characters(config, reading).fingerprint == notes["fingerprint"] for reading in readings):
            raise MechiclError(
                f"The images in {config.data} have changed since the sweep in {self.path} read them, and its results "
                "are of the earlier ones: give another --out, or put those images back."
            )

    def encoder_file(self, config: Config) -> Path:
        return self._input("encoder", config, _AFTER_ENCODER)

    def images_file(self, config: Config, device: torch.device) -> Path:
        """What ``python -m mechicl.train`` would prepare. The first run to need it makes it."""

        def prepare(path: Path) -> None:
            inputs = RunInputs(config, self.characters(config))
            encoder = self.encoder_file(config)
            _made(encoder, lambda path: write_tensors(path, inputs.encoder(device), {}))
            inputs.prepare(device, read_tensors(encoder)[0]).save(path)

        return _made(self._input("images", config, _AFTER_IMAGES), prepare)

    def _input(self, stage: str, config: Config, ignoring: tuple[str, ...]) -> Path:
        drawn = f"-{glyph_count(config)}" if config.data == "glyphs" else ""
        return self.path / "inputs" / f"{stage}-{key_of(config, ignoring)}{drawn}.safetensors"


def _made(path: Path, make: Callable[[Path], None]) -> Path:
    with locked(path.with_suffix(".lock"), _SECONDS_TO_PREPARE, f"preparing {path.name}"):
        if not path.exists():
            make(path)
    return path
