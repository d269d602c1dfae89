"""Seeing a sweep's runs through."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from mechicl.config import Config
from mechicl.data.sources import fitted
from mechicl.errors import MechiclError
from mechicl.model.size import flops_per_step
from mechicl.progress import progress, say
from mechicl.sweeps.executors import Executor
from mechicl.sweeps.plan import Run
from mechicl.sweeps.store import Store
from mechicl.training.interrupts import Stopped, on_signals
from mechicl.training.prepare import Ingredients

_OUTCOMES = {"finished": "finished at step {}", "diverged": "diverged; its last good state is of step {}"}
_SECONDS_BETWEEN_LINES = 60
_ENCODER_FLOPS_PER_PIXEL = 40_000
"""For each pixel of one image of an episode, set so that a step through the encoder weighs about what it takes."""
_PRETRAINING_FLOPS_PER_PIXEL = 2_000_000
"""Likewise for a step of pre-training, with all its images."""


def fit_to_data(runs: list[Run], store: Store) -> list[Run]:
    """Reads each data set once. Defaults shrink to fit it, and data that cannot serve some run is refused."""
    sources = {store.characters_file(run.config): run.config for run in runs}
    characters = {path: store.characters(config) for path, config in sources.items()}
    # The runs on one data set hold out the same characters, or conditions would differ in more than their settings.
    heldout: dict[Path, int] = {}
    notices, fitting = [], []
    for run in runs:
        config, notice = fitted(run.config, characters[path := store.characters_file(run.config)], run.given)
        heldout[path] = min(heldout.get(path, config.heldout_characters), config.heldout_characters)
        notices.append(notice)
        fitting.append(replace(run, config=config))
    for index, run in enumerate(runs):
        path = store.characters_file(run.config)
        if "heldout_characters" not in run.given:
            fitting[index] = replace(run, config=replace(fitting[index].config, heldout_characters=heldout[path]))
        try:
            Ingredients(fitting[index].config, characters[path])
        except MechiclError as error:
            raise MechiclError(f"For {run}: {error} A flag overrides what a study sets.") from error
    for notice in filter(None, dict.fromkeys(notices)):
        say(notice)
    return fitting


def complete(runs: list[Run], store: Store, executor: Executor, on_finish: Callable[[], None]) -> dict[Run, str]:
    """Trains the runs that are not finished, and returns those that failed, each with its cause."""
    distinct = {run.key: run for run in reversed(runs)}
    pending = {run.key: distinct[run.key] for run in runs if not store.summary_file(run.key).exists()}
    say(f"{len(distinct)} runs in {store.path}: {len(distinct) - len(pending)} finished, {len(pending)} to train.")
    if not pending:
        return {}
    store.create()
    for key in pending:
        store.error_file(key).unlink(missing_ok=True)
    configs = {key: run.config for key, run in pending.items()}
    # One run for each encoder goes ahead, so that workers do not sit waiting for the same one.
    leaders = set({store.encoder_file(config): key for key, config in reversed(configs.items())}.values())
    configs = {key: config for key, config in configs.items() if key in leaders} | configs
    clock, signals, failed = _Clock(configs, leaders, store), list[int](), {}
    with on_signals(signals.append), progress("Sweeping", clock.total) as advance:
        executor.submit(configs)
        while pending and not signals:
            ended = pending.keys() - executor.unfinished()
            advance(clock.update(ended))
            for key in sorted(ended):
                run, summary = pending.pop(key), store.summary(key)
                if summary is None:
                    error = store.error_file(key)
                    cause = error.read_text("utf-8") if error.exists() else "Its job was killed or cancelled."
                    failed[run] = f"{cause} Log: {executor.log_of(key)}"
                outcome = _OUTCOMES[summary["status"]].format(summary["steps"]) if summary else f"FAILED. {failed[run]}"
                say(f"[{len(distinct) - len(pending)}/{len(distinct)}] {run}: {outcome}")
            if ended:
                on_finish()
            if pending:
                clock.report(len(pending), now=bool(ended))
                time.sleep(0.25)
        if pending:
            raise Stopped(f"{executor.leave()} The same command continues the sweep.", signals[0])
    return failed


class _Clock:
    """Estimates the time left from the arithmetic done so far and the arithmetic to come."""

    def __init__(self, configs: dict[str, Config], leaders: set[str], store: Store) -> None:
        self.configs, self.leaders, self.store, self.began = configs, leaders, store, time.monotonic()
        self.left = {key: self._work_left(key) for key in configs}
        self.total, self.spoke, self.read = sum(self.left.values()), self.began, self.began

    def update(self, ended: set[str]) -> int:
        """Returns the work done since the last call."""
        before = sum(self.left.values())
        self.left = {key: work for key, work in self.left.items() if key not in ended}
        if time.monotonic() - self.read > 5:
            self.left, self.read = {key: self._work_left(key) for key in self.left}, time.monotonic()
        return before - sum(self.left.values())

    def report(self, runs: int, now: bool) -> None:
        left, moment = sum(self.left.values()), time.monotonic()
        if now or moment - self.spoke > _SECONDS_BETWEEN_LINES:
            self.spoke, done = moment, self.total - left
            estimate = f"about {timedelta(seconds=round((moment - self.began) * left / done))}" if done > 0 else "time"
            say(f"  {runs} to go, {estimate} left{'' if done > 0 else ' not yet known'}")

    def _work_left(self, key: str) -> int:
        config = self.configs[key]
        pretrains = key in self.leaders and not (config.encoder or self.store.encoder_file(config).exists())
        pretraining = pretrains * config.encoder_steps * config.image_size**2 * _PRETRAINING_FLOPS_PER_PIXEL
        return pretraining + (config.steps - self.store.step(key)) * _work_per_step(config) + 1


def _work_per_step(config: Config) -> int:
    pixels = config.trains_on_pixels * config.batch_size * config.image_size**2
    return flops_per_step(config, config.classes * config.labels_per_class) + pixels * _ENCODER_FLOPS_PER_PIXEL
