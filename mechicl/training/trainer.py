"""A model in training: its weights, its optimiser, and where it is in its stream of episodes."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mechicl.config import Config
from mechicl.devices import has_bf16
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights, prefixed, under
from mechicl.progress import say
from mechicl.runs import upgrade
from mechicl.runs.images import StoredImages
from mechicl.runs.matching import origin
from mechicl.runs.storage import read_tensors, write_tensors
from mechicl.runs.version import METRICS_FORMAT
from mechicl.seeds import seeded_globally, stream
from mechicl.task.episodes import Episodes
from mechicl.task.sampler import STEPS_PER_DRAW, Sampler
from mechicl.training.callbacks import Callbacks, call_on_step, checked_loss, label_reset
from mechicl.training.episode_source import draw_from
from mechicl.training.monitor import measure
from mechicl.training.network import Network, Runner
from mechicl.training.step import Step


def learning_rate(config: Config, step: int) -> float:
    """The rate of the ``step``-th update, counting from 1. Past the end of a schedule that decays to 0, it is 0."""
    warm_up = step / config.warmup_steps
    if config.schedule == "constant":
        return config.learning_rate * min(warm_up, 1.0)
    if config.schedule == "inverse-sqrt":
        return config.learning_rate * min(warm_up, warm_up**-0.5)
    return config.learning_rate * min(warm_up, 1.0, 4 * max(0, config.steps + 1 - step) / config.steps)


def wants_bf16(config: Config, device: torch.device) -> bool:
    """``auto`` picks bfloat16 only on a GPU. Most CPUs emulate it, which is slower than float32."""
    if config.precision == "bf16" and not has_bf16(device):
        raise MechiclError(f"--precision bf16 needs bfloat16 instructions, which this {device.type} lacks: use fp32.")
    if config.precision == "auto":
        return has_bf16(device) and device.type == "cuda"
    return config.precision == "bf16"


class Trainer:
    """A step's episodes and noise depend on the seed and the step's number alone."""

    def __init__(
        self,
        config: Config,
        images: StoredImages,
        device: torch.device,
        compile: bool = False,
        runner: Runner | None = None,
        callbacks: Callbacks | None = None,
    ) -> None:
        self.config = config
        self.device = device
        self.origin = origin(config, images)
        self.network = Network(config, images, wants_bf16(config, device), runner).to(device)
        self.sampler = Sampler(self.network.layout, images.counts, config).to(device)
        self.update = Step(self.network, device, compile)
        self.step = self.steps_before = 0
        self.rows: list[dict[str, Any]] = []
        self.devices: set[str] = set()
        """The kinds that have taken steps. Each draws other episodes from the same seed."""
        self._drawn: Episodes | None = None
        callbacks = callbacks or Callbacks()
        self._loss = callbacks.loss
        self._source = callbacks.episodes
        self._runs_functions = runner is not None or callbacks.loss is not None
        self._on_step = [label_reset(config)] if config.reset_labels_every else []
        self._on_step += [] if callbacks.on_step is None else [callbacks.on_step]
        self.on_step_due = False
        """Whether the last update is made and its ``on_step`` is not, since that raised an error."""

    @torch.no_grad()
    def start_from(self, weights: Weights, steps_before: int) -> None:
        """Takes on the weights of a checkpoint. The steps behind them give this run episodes that it has not seen."""
        for name, weight in self.network.transformer.weights().items():
            weight.copy_(weights[name])
        self.steps_before = steps_before

    def advance(self) -> None:
        """Takes the next step.

        If a user's function raises an error, the state is still one that can be saved and resumed.
        """
        if not self.on_step_due:
            self._update(learning_rate(self.config, self.step + 1))
        if self._on_step:
            self.on_step_due = True
            with seeded_globally(self._stream("on_step", self.step).initial_seed(), self.device):
                for on_step in self._on_step:
                    call_on_step(on_step, self.step, self.network.weights())
            self.on_step_due = False

    def _update(self, rate: float) -> None:
        if self.step % STEPS_PER_DRAW == 0:
            self.update.flush_moments()
        batch = self._next_batch()
        images = self.network.fetch(batch.tokens, self._stream("noise", self.step))
        loss = None if self._loss is None else partial(checked_loss, self._loss, batch)
        classes = [batch.classes] if self.network.clamped else []
        with self._running_functions() if self._runs_functions else nullcontext():
            self.update(images, batch.labels, rate, *classes, loss=loss)
        self.step += 1
        self.devices.add(self.device.type)

    def _next_batch(self) -> Episodes:
        if self._source is not None:
            with seeded_globally(self._stream("source", self.step).initial_seed(), self.device):
                return draw_from(self._source, self.step + 1, self.sampler, self._stream("sample", self.step))
        draw, place = divmod(self.step, STEPS_PER_DRAW)
        if place == 0 or self._drawn is None:
            self._drawn = self.draw(draw)
        size = self.config.batch_size
        return self._drawn[place * size : (place + 1) * size]

    @contextmanager
    def _running_functions(self) -> Iterator[None]:
        """If one fails, the forward pass has already moved batch norm's running averages, so they are put back."""
        averages = [(value, value.clone()) for value in self.network.encoder.buffers() if self.config.joint]
        try:
            with seeded_globally(self._stream("clamps", self.step + 1).initial_seed(), self.device):
                yield
        except BaseException:
            for value, before in averages:
                value.copy_(before)
            raise

    def _stream(self, purpose: str, number: int) -> torch.Generator:
        earlier = [self.steps_before] if self.steps_before else []
        return stream(self.config.seed, purpose, number, *earlier, device=self.device)

    def draw(self, number: int) -> Episodes:
        """The episodes of the ``number``-th hundred steps. Cycling ranks go round once in the run."""
        config = self.config
        n = STEPS_PER_DRAW * self.config.batch_size
        shift = None
        if config.cycle_ranks:
            seen = number * n + torch.arange(n, device=self.device)[:, None]
            shift = seen * config.classes // (config.steps * config.batch_size)
        rng = self._stream("episodes", number)
        return self.sampler.mixture(n, rng, config.p_bursty, config.p_repeat, config.p_relabel, shift)

    def record(self, seconds: float = 0.0) -> dict[str, Any]:
        """Adds a row of metrics, with the mean loss since the last."""
        loss = self.update.loss_sum.item() / (self.step - (self.rows[-1]["step"] if self.rows else 0))
        accuracies = measure(self.network, self.sampler, self.config.eval_episodes)
        self.update.loss_sum.zero_()
        row = {"format": METRICS_FORMAT, "step": self.step, "seconds": round(seconds, 1), "loss": loss}
        self.rows.append(row | accuracies)
        return self.rows[-1]

    def is_finite(self) -> bool:
        finite = torch.stack([value.isfinite().all() for value in self.network.state_dict().values()]).all()
        return bool(finite) and math.isfinite(self.update.loss_sum.item())

    def save_weights(self, path: Path) -> None:
        write_tensors(path, self.network.weights(), self._notes())

    def save_state(self, path: Path, seconds: float) -> None:
        tensors = prefixed("network.", self.network.state_dict()) | prefixed("adam.", self.update.state())
        notes = {"rows": self.rows, "seconds": seconds, "threads": torch.get_num_threads()}
        notes |= {"on_step_due": True} if self.on_step_due else {}
        write_tensors(path, tensors, notes | self._notes())

    def _notes(self) -> dict[str, Any]:
        return {"step": self.step, "steps_before": self.steps_before, "devices": sorted(self.devices)} | self.origin

    def restore(self, path: Path) -> float:
        """Returns the seconds spent so far."""
        tensors, notes = read_tensors(path)
        self.network.load_state_dict(under("network.", tensors))
        self.update.restore(under("adam.", tensors))
        self.step = notes["step"]
        self.steps_before = notes.get("steps_before", 0)
        self.rows = upgrade.metrics_rows(notes["rows"], path)
        self.devices = set(notes.get("devices", ()))
        self.on_step_due = notes.get("on_step_due", False)
        # Sums are split among the threads, so their number decides the last bits.
        if self.device.type == "cpu" and torch.get_num_threads() != notes["threads"] <= (os.cpu_count() or 1):
            say(f"Using {notes['threads']} threads, as the run did, so that its result stays the same.")
            torch.set_num_threads(notes["threads"])
        return float(notes["seconds"])
