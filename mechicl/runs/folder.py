"""The files of a run folder. A shipped checkpoint is one too, less what only training needs."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.runs import upgrade
from mechicl.runs.images import StoredImages
from mechicl.runs.storage import PARTIAL, read_json, read_some, write_bytes, write_json
from mechicl.runs.version import FORMAT
from mechicl.shipped import SHIPPED, shipped_names
from mechicl.system import as_text, check_writable, command_line, locked
from mechicl.task.images.reading import Reading
from mechicl.task.layout import Layout

_LOCK = ".lock"


def check_names_a_checkpoint(checkpoint: object) -> None:
    if not isinstance(checkpoint, str | os.PathLike):
        given = "None" if checkpoint is None else f"A {type(checkpoint).__name__}"
        raise MechiclError(f"{given} names no checkpoint: give one of {', '.join(shipped_names())}, or a run's folder.")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def find(cls, checkpoint: str | os.PathLike[str]) -> "RunFolder":
        """A shipped checkpoint by its name, or a run folder by its path."""
        check_names_a_checkpoint(checkpoint)
        if isinstance(checkpoint, str) and checkpoint in shipped_names():
            return cls(SHIPPED / checkpoint)
        folder = cls(Path(checkpoint).expanduser())
        if folder.path.is_file() and cls(folder.path.parent).config_file.is_file():
            raise MechiclError(f"{checkpoint} is one file of a run: give its folder, {folder.path.parent}.")
        if not folder.config_file.is_file():
            raise MechiclError(
                f"There is no checkpoint {str(checkpoint)!r}: use one of {', '.join(shipped_names())}, "
                "a run folder, or a Haiku .npz file."
            )
        return folder

    @classmethod
    def make_next(cls, preset: str) -> "RunFolder":
        """Makes the first free runs/PRESET-N. Only one process can succeed in making a folder."""
        Path("runs").mkdir(exist_ok=True)
        index = 0
        while True:
            index += 1
            path = Path("runs", f"{preset}-{index}")
            with suppress(FileExistsError):
                path.mkdir()
                return cls(path)

    @property
    def config_file(self) -> Path:
        return self.path / "config.json"

    @property
    def model_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def state_file(self) -> Path:
        return self.path / "state.safetensors"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def plot_file(self) -> Path:
        return self.path / "learning-curve.png"

    @property
    def images_file(self) -> Path:
        return self.path / str(read_json(self.config_file).get("images"))

    def snapshot_file(self, step: int) -> Path:
        return self.path / "snapshots" / f"step-{step}.safetensors"

    def snapshot_steps(self) -> list[int]:
        steps = (path.stem.removeprefix("step-") for path in self.path.glob("snapshots/step-*.safetensors"))
        return sorted(int(step) for step in steps if step.isdigit())

    def read_config(self) -> Config:
        settings = read_json(self.config_file).get("config")
        if not isinstance(settings, dict):
            raise MechiclError(f"{self.config_file} has no settings: restore it from a copy.")
        return Config().override(settings)

    def read_images(self) -> StoredImages:
        if not (path := self.images_file).exists() and path.parent.name == "inputs":
            raise MechiclError(
                f"{self.path} is a run of a sweep, whose images stay in the sweep's inputs folder: copy the whole "
                f"sweep, or put that file at {path}."
            )
        return StoredImages.load(path)

    def reading(self) -> Reading:
        """The rules by which its image files became classes."""
        return upgrade.reading(upgrade.data_format(self.path))

    def write_classes(self, names: Sequence[str], layout: Layout) -> None:
        """For the user to read: which folder each class shows, and under which output."""
        ids = torch.arange(layout.classes)
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["format", "class", "label", "folder", "transform", "held_out"])
        rows = torch.stack([ids, layout.character_of(ids), layout.transform_of(ids)], dim=1)
        for index, character, transform in rows.tolist():
            label = index * layout.labels_per_class
            held_out = index in layout.heldout
            table.writerow([FORMAT, index, label, as_text(names[character]), transform, held_out])
        write_bytes(self.path / "classes.csv", text.getvalue().encode(errors="replace"))

    def write_config(self, config: Config, images: str = "images.safetensors", **records: object) -> None:
        """``records`` are further keys. Empty ones are left out."""
        kept = {name: value for name, value in records.items() if value}
        write_json(self.config_file, {"images": images, "config": asdict(config)} | kept)

    def functions(self) -> dict[str, Any]:
        """What is recorded of the Python functions that the run was given. ``docs/formats.md`` has the keys."""
        stored = read_json(self.config_file).get("functions", {})
        return {"clamps": [], "clamped_logits": [], "evaluations": []} | upgrade.functions(stored)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The state holds the rows too, so a file that was cut off or lost costs nothing."""
        try:
            lines = self.metrics_file.read_text(encoding="utf-8-sig").splitlines()
            rows = [json.loads(line) for line in lines if line]
        except (FileNotFoundError, ValueError) as error:
            notes = read_some(self.state_file, "adam.loss_sum")[1]
            if "rows" not in notes:
                raise MechiclError(f"{self.metrics_file} is missing or cut off: restore it from a copy.") from error
            rows = notes["rows"]
        return upgrade.metrics_rows(rows, self.metrics_file)

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_bytes(self.metrics_file, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def require_unused(self, argument: str = "--out", resume: str = "") -> None:
        """The arguments are the caller's words for the folder, and for continuing a run."""
        if not self.path.exists():
            return
        # A process killed before it wrote the config leaves nothing worth keeping.
        leftovers = _LOCK, PARTIAL, self.config_file.name + PARTIAL
        if self.path.is_dir() and all(file.name in leftovers for file in self.path.iterdir()):
            return
        resume = resume or (command_line("--resume", self.path) if argument == "--out" else "")
        hint = f", or continue it with {resume}" if resume and self.config_file.exists() else ""
        raise MechiclError(f"{self.path} already exists, and is never overwritten: choose another {argument}{hint}.")

    @contextmanager
    def written_whole(self, argument: str, last: str) -> Iterator[Path]:
        """Yields a hidden folder to write into. Its files move into this one only if all were written, ``last`` last.

        So a failure leaves nothing that blocks the next attempt.
        """
        self.require_unused(argument)
        with self.locked():
            self.require_unused(argument)
            shutil.rmtree(staging := self.path / PARTIAL, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
                for file in sorted(staging.iterdir(), key=lambda file: file.name == last):
                    file.replace(self.path / file.name)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder if need be, and keeps other writers out."""
        check_writable(self.path, folder=True)
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / _LOCK, 0, f"writing to {self.path}"):
            yield
