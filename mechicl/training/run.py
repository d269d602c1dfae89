"""Training into a run folder, from its start or from its last saved state."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from mechicl.config import Config
from mechicl.devices import configure, resolve_device
from mechicl.errors import MechiclError
from mechicl.progress import progress, say
from mechicl.runs.folder import RunFolder
from mechicl.runs.matching import read_matching
from mechicl.runs.version import versions
from mechicl.system import check_writable
from mechicl.task.images.sources import ADAPTABLE, fitted
from mechicl.training.inputs import RunInputs, characters_for
from mechicl.training.interrupts import Stopped, on_signals
from mechicl.training.logs import Row, describe, require_tensorboard, save_curves, tensorboard_log
from mechicl.training.memory import require_memory
from mechicl.training.monitor import is_built_in
from mechicl.training.options import Options
from mechicl.training.starting import read_start, require_choice_of_clamps
from mechicl.training.trainer import Trainer, wants_bf16
from mechicl.training.user_functions import NONE, UserFunctions


class Diverged(MechiclError):
    """The loss stopped being finite. Resuming would only repeat that."""


class Paused(Exception):
    """``Options.max_minutes`` have passed, and the state is saved. It is no error, so the command exits with 0."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        super().__init__(f"Paused {folder.path} at step {step}")
        self.folder = folder
        self.step = step


def start(
    config: Config,
    out: Path | None,
    options: Options,
    given: Collection[str] = ADAPTABLE,
    preset: str = "quick",
    functions: UserFunctions = NONE,
) -> RunFolder:
    """Trains into a new folder, by default named after the preset. Settings not ``given`` shrink to fit small data."""
    deadline = options.deadline()
    if out:
        RunFolder(out).require_unused()
    check_writable(out or Path("runs"), folder=True)
    require_choice_of_clamps(config, "clamp" in given or bool(functions.clamps))
    device = _checked_device(config, options)
    # The number of classes may yet shrink to fit the data. All else is refused before the data is read.
    require_memory(config if "classes" in given else replace(config, classes=2, supports=0), device)
    characters = characters_for(config)
    config, notice = fitted(config, characters, given)
    require_memory(config, device)
    inputs = RunInputs(config, characters)
    for line in filter(None, (notice, *config.ignored(given), *inputs.notices)):
        say(line)
    folder = RunFolder(out) if out else RunFolder.make_next(preset)
    with folder.locked():
        folder.require_unused()
        folder.write_config(config.anchored(), functions=functions.record, versions=versions())
        _prepare(folder, inputs, device, options)
        del inputs, characters
        _Run(folder, config, device, options, functions).finish(deadline)
    return folder


def resume(path: Path, options: Options, plot: bool = True, functions: UserFunctions = NONE) -> RunFolder:
    """Continues from the last saved state, or from the beginning if none was saved."""
    folder = RunFolder(path)
    deadline = options.deadline()
    if not folder.config_file.is_file():
        raise MechiclError(f"--resume {path} is not a run folder: give the --out of an earlier run, or start anew.")
    config = folder.read_config()
    if folder.model_file.exists() and not folder.state_file.exists():
        raise MechiclError(
            f"{folder.state_file} is missing, so this run cannot continue: train into a new --out, with --init-from "
            "to start from its weights."
        )
    for notice in functions.check_resumes(folder):
        say(notice)
    device = _checked_device(config, options)
    with folder.locked():
        if not folder.images_file.exists() and not folder.state_file.exists():
            _prepare(folder, RunInputs(config), device, options)
        _Run(folder, config, device, options, functions).finish(deadline, plot)
    return folder


def _prepare(folder: RunFolder, inputs: RunInputs, device: torch.device, options: Options) -> None:
    def stop(number: int) -> None:
        raise Stopped(f"Stopped before the first step. To start again: {options.resume_command(folder.path)}", number)

    if names := inputs.characters.names:
        folder.write_classes(names, inputs.layout)
    with on_signals(stop):
        inputs.prepare(device).save(folder.images_file)


def _checked_device(config: Config, options: Options) -> torch.device:
    device = resolve_device(options.device)
    wants_bf16(config, device)
    if options.tensorboard:
        require_tensorboard()
    configure(device)
    return device


class _Run:
    def __init__(
        self, folder: RunFolder, config: Config, device: torch.device, options: Options, functions: UserFunctions
    ) -> None:
        self.folder = folder
        self.config = config
        self.options = options
        stored, images = read_matching(folder)
        self.trainer = Trainer(stored, images, device, options.compile, functions.runner, functions.callbacks)
        self.evaluate = functions.evaluate and partial(functions.evaluate, self.trainer, images)
        if config.init_from and not folder.state_file.exists():
            source = read_start(config)
            self.trainer.start_from(source.weights, source.steps)
        spent = self.trainer.restore(folder.state_file) if folder.state_file.exists() else 0.0
        self.began = time.monotonic() - spent
        self.saved = self.trainer.step
        kept = min(config.snapshots, config.steps)
        self.snapshots = {config.steps * index // kept for index in range(kept + 1)} if kept else set()
        self.suspects = (["clamps"] if functions.clamps else []) + functions.callbacks.names
        from_python = "call train_model again with resume=True" if functions.record else ""
        self.resume_command = from_python or options.resume_command(folder.path)

    def finish(self, deadline: float, plot: bool = True) -> None:
        """It takes one step even past the deadline, so that a run which is resumed often enough ends."""
        trainer = self.trainer
        config = self.config
        signals: list[int] = []
        doing = f"Training on {trainer.device}" if trainer.step < config.steps else "Already finished; nothing to train"
        board = self.folder.path / "tensorboard" if self.options.tensorboard else None
        with (
            on_signals(signals.append),
            tensorboard_log(board, trainer.step) as log,
            progress(f"{doing} from step {trainer.step}", config.steps, trainer.step) as advance,
        ):
            last_row = trainer.rows[-1] if trainer.rows else {}
            if last_row.get("step") == trainer.step and all(map(is_built_in, last_row)):
                self._evaluated(last_row)
            measured = trainer.step % config.eval_every == 0 or trainer.step == config.steps
            if measured and trainer.step > last_row.get("step", 0) and not trainer.on_step_due:
                log(self._record())
            self._write(state=True)
            late = False
            while (trainer.step < config.steps or trainer.on_step_due) and not late:
                with self._saving_on_error("Your function") if self.suspects else nullcontext():
                    trainer.advance()
                advance(1)
                stopping = bool(signals)
                late = time.monotonic() > deadline
                last = trainer.step == config.steps
                measuring = last or trainer.step % config.eval_every == 0
                saving = last or stopping or late or trainer.step % self.options.save_every == 0
                if measuring or saving or trainer.step in self.snapshots:
                    self._require_finite()
                    if measuring:
                        log(row := self._record())
                        say(describe(row, config.steps))
                    self._write(state=saving)
                if stopping and not last:
                    raise Stopped(f"Saved at step {self.saved}. To continue: {self.resume_command}", signals[0])
            if plot and trainer.rows:
                save_curves(trainer.rows, self.folder.plot_file)
        if trainer.step < config.steps:
            raise Paused(self.folder, trainer.step)

    def _evaluated(self, row: Row) -> Row:
        """If an evaluation fails, the row is saved without it, and completed on resuming."""
        with self._saving_on_error("An evaluation"):
            row |= self.evaluate() if self.evaluate else {}
        return row

    @contextmanager
    def _saving_on_error(self, culprit: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.trainer.is_finite():
                self._write(state=True)
            saved = f"The run is saved at step {self.saved}; {self.resume_command}."
            if isinstance(error, Exception):
                error.add_note(f"{culprit} failed. {saved}")
            else:
                # Python prints no note for sys.exit().
                say(saved)
            raise

    def _record(self) -> Row:
        """A clamp runs in the metrics too. If it fails there, the row is measured on resuming."""
        with self._saving_on_error("A clamp") if self.suspects else nullcontext():
            row = self.trainer.record(time.monotonic() - self.began)
        return self._evaluated(row)

    def _require_finite(self) -> None:
        if not self.trainer.is_finite():
            fix = "train again with a lower --learning-rate or more --warmup-steps"
            if self.suspects:
                fix = f"check that your {' and '.join(self.suspects)} keep values and gradients finite, or else {fix}"
            raise Diverged(
                f"The loss is not finite by step {self.trainer.step}. {self.folder.path} keeps the last good state, "
                f"of step {self.saved}: {fix}."
            )

    def _write(self, state: bool) -> None:
        """The state is the record. What comes before it here is written again on the way back from an earlier state,
        and what comes after it is written again as soon as it is restored."""
        trainer = self.trainer
        folder = self.folder
        try:
            if trainer.step in self.snapshots:
                folder.snapshot_file(trainer.step).parent.mkdir(exist_ok=True)
                trainer.save_weights(folder.snapshot_file(trainer.step))
            if state:
                trainer.save_state(folder.state_file, time.monotonic() - self.began)
                self.saved = trainer.step
                trainer.save_weights(folder.model_file)
            folder.write_metrics(trainer.rows)
        except (MechiclError, OSError) as error:
            raise MechiclError(
                f"{error} The state of step {self.saved} is safe; then run {self.resume_command}"
            ) from error
