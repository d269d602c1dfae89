"""Seeing a sweep's runs through."""

import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from mechicl.errors import MechiclError
from mechicl.progress import progress, say
from mechicl.runs import upgrade
from mechicl.sweeps.executors import Executor
from mechicl.sweeps.own_metrics import Metrics, measure_own
from mechicl.sweeps.plan import Run, key_of
from mechicl.sweeps.store import Store
from mechicl.sweeps.tables import Tables, record
from mechicl.system import check_writable
from mechicl.task.images.sources import fitted
from mechicl.training.inputs import RunInputs
from mechicl.training.interrupts import Stopped, on_signals
from mechicl.training.starting import require_choice_of_clamps

_OUTCOMES = {"finished": "finished at step {}", "diverged": "diverged; its last good state is of step {}"}
_SECONDS_BETWEEN_COUNTS = 30


def run_sweep(
    runs: list[Run], store: Store, executor: Executor, results: Path, metrics: Metrics | None = None
) -> dict[Run, str]:
    """Trains the runs that are not finished, and records all. Returns those that failed, each with its cause."""
    for folder in (store.path, results):
        check_writable(folder, folder=True)
    before = Tables.read(results).runs
    executor.check([run.config for run in runs])
    runs = as_begun(fit_to_data(runs, store), store)
    if dropped := (before.study.isin({run.study for run in runs}) & ~before.run.isin({run.key for run in runs})).sum():
        say(f"This replaces {dropped} rows of {results / 'runs.csv'}, whose runs stay. Other --results keep both.")
    failed = _complete(runs, store, executor, results)
    record(runs, store, results)
    if metrics:
        measure_own(metrics, list(dict.fromkeys(run.key for run in runs)), store)
        record(runs, store, results)
    return failed


def fit_to_data(runs: list[Run], store: Store) -> list[Run]:
    """Reads each data set once. Defaults shrink to fit it, and data that cannot serve some run is refused."""
    by_source: dict[Path, list[Run]] = defaultdict(list)
    for run in runs:
        require_choice_of_clamps(run.config, "clamp" in run.given)
        by_source[store.characters_file(run.config)].append(run)
    notices = []
    configs = {}
    for group in by_source.values():
        store.require_same_data(group[0].config)
        characters = store.characters(group[0].config)
        fits = [fitted(run.config, characters, run.given) for run in group]
        # The runs on one data set hold out the same characters, or conditions would differ in more than their settings.
        heldout = min(config.heldout_characters for config, _ in fits)
        for run, (config, notice) in zip(group, fits, strict=True):
            configs[run] = config if "heldout_characters" in run.given else replace(config, heldout_characters=heldout)
            notices.append(notice)
            try:
                RunInputs(configs[run], characters)
            except MechiclError as error:
                raise MechiclError(f"For {run}: {error} A flag overrides what a study sets.") from error
    for config in {(each.init_from, each.init_step, each.encoder): each for each in configs.values()}.values():
        store.pin_source(config)
    for notice in filter(None, dict.fromkeys(notices)):
        say(notice)
    return [replace(run, config=configs[run]) for run in runs]


def as_begun(runs: list[Run], store: Store) -> list[Run]:
    """With the settings that the stored runs have, where an earlier release began the sweep."""
    planned = [run.config for run in runs]
    given = [run.given for run in runs]
    configs = upgrade.sweep_configs(store.path, planned, given, lambda config: store.folder(key_of(config)).path)
    return [replace(run, config=config) for run, config in zip(runs, configs, strict=True)]


def _complete(runs: list[Run], store: Store, executor: Executor, results: Path) -> dict[Run, str]:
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

    def steps_left() -> int:
        return sum(run.config.steps - store.step(key) for key, run in pending.items())

    signals: list[int] = []
    failed = {}
    total = steps_left()
    done = 0
    began = counted = time.monotonic()
    with on_signals(signals.append), progress("Sweeping", total) as advance:
        executor.submit(configs)
        while pending and not signals:
            ended = pending.keys() - executor.unfinished()
            for key in sorted(ended):
                run = pending.pop(key)
                summary = store.summary(key)
                if summary is None:
                    error = store.error_file(key)
                    cause = error.read_text("utf-8") if error.exists() else "Its job was killed or cancelled."
                    failed[run] = f"{cause} Log: {executor.log_of(key)}"
                outcome = _OUTCOMES[summary["status"]].format(summary["steps"]) if summary else f"FAILED. {failed[run]}"
                say(f"[{len(distinct) - len(pending)}/{len(distinct)}] {run}: {outcome}")
            if ended:
                record(runs, store, results)
            if pending and (ended or time.monotonic() - counted > _SECONDS_BETWEEN_COUNTS):
                before = done
                done = total - steps_left()
                counted = time.monotonic()
                advance(done - before)
                remaining = tqdm.format_meter(done, total, counted - began, bar_format="{remaining}")
                say(f"  {len(pending)} to go; time left: {remaining}")
            time.sleep(0.25)
        if pending:
            raise Stopped(f"{executor.leave()} The same command continues the sweep.", signals[0])
    return failed
