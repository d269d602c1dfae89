"""One run of a sweep, as the process that submitit starts carries it out."""

import math
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from submitit.helpers import DelayedSubmission

from mechicl.allocator import keep_freed_memory
from mechicl.config import Config
from mechicl.devices import resolve_device
from mechicl.errors import MechiclError
from mechicl.model.cost import flops_per_step, parameters
from mechicl.runs.folder import RunFolder
from mechicl.runs.matching import read_matching
from mechicl.runs.storage import write_bytes, write_json
from mechicl.runs.version import METRICS_FORMAT, versions
from mechicl.sweeps.plan import key_of
from mechicl.sweeps.store import Store
from mechicl.system import locked
from mechicl.task.evaluations import COMMONEST_PAIR, Evaluation, icl_by_band
from mechicl.task.layout import UNTRAINED
from mechicl.training.interrupts import Stopped, on_signals
from mechicl.training.monitor import accuracies, measure
from mechicl.training.options import Options
from mechicl.training.run import Diverged, resume
from mechicl.training.trainer import Trainer

_WAIT_FOR_SLURM = 120
_WAIT_FOR_RUN = 60
_MORE_EPISODES = 4


@dataclass(frozen=True)
class Job:
    """Calling it again continues the run, so a requeued job needs no state of its own.

    ``gpus`` is a local job's CUDA_VISIBLE_DEVICES, which submitit would blank. Slurm sets its own. ``driver`` is a
    lock that the process which started a local job holds for as long as it lives.
    """

    config: Config
    store: Store
    options: Options
    threads: int
    gpus: str | None = None
    driver: Path | None = None

    def __call__(self) -> None:
        if self.gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus
        keep_freed_memory()
        torch.set_num_threads(self.threads)
        key = key_of(self.config)
        timed_out = []

        def stop(number: int) -> None:
            raise Stopped("Stopped.", number)

        def save_first(number: int, frame: Any) -> None:
            timed_out.append(number)
            signal.raise_signal(signal.SIGTERM)

        # submitit requeues on this signal, which Slurm sends shortly before the time limit.
        requeue = signal.signal(signal.SIGUSR2, save_first)
        try:
            with on_signals(stop), locked(self.store.logs / f"{key}.lock", _WAIT_FOR_RUN, "training this run"):
                if self.driver:
                    threading.Thread(target=_stop_after, args=(self.driver,), daemon=True).start()
                if not self.store.summary_file(key).exists():
                    self._train(key)
        except Stopped as stopped:
            print(stopped, file=sys.stderr)
            if timed_out and callable(requeue):
                requeue(signal.SIGUSR2, None)
            # Slurm requeues a job that it pre-empts, but not one that has ended by itself in the meantime.
            if os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
                time.sleep(_WAIT_FOR_SLURM)
            sys.exit(stopped.exit_status)
        except Exception as error:
            cause = str(error) if isinstance(error, MechiclError) else f"{type(error).__name__}: {error}"
            write_bytes(self.store.error_file(key), cause.encode())
            raise

    def checkpoint(self) -> DelayedSubmission:
        return DelayedSubmission(self)

    def _train(self, key: str) -> None:
        folder = self.store.folder(key)
        device = resolve_device(self.options.device)
        images = self.store.images_file(self.config, device)
        if not folder.config_file.exists():
            folder.path.mkdir(exist_ok=True)
            folder.write_config(self.config, f"../../inputs/{images.name}", versions=versions())
        try:
            resume(folder.path, self.options, plot=False)
            status = "finished"
        except Diverged:
            status = "diverged"
        write_json(
            self.store.summary_file(key), {"format": METRICS_FORMAT, "status": status} | _summarise(folder, device)
        )


def _stop_after(driver: Path) -> None:
    with FileLock(driver):
        os.kill(os.getpid(), signal.SIGTERM)


def _summarise(folder: RunFolder, device: torch.device) -> dict[str, Any]:
    """Of the last saved state, on four times the episodes of a row of metrics, with ICL by band of label rank."""
    config, images = read_matching(folder)
    trainer = Trainer(config, images, device)
    seconds = trainer.restore(folder.state_file)
    network = trainer.network
    sampler = trainer.sampler
    episodes = _MORE_EPISODES * config.eval_episodes
    bands = []
    for (first, last), icl in icl_by_band(sampler.layout).items():
        owners = math.ceil(first / config.labels_per_class), math.ceil(last / config.labels_per_class)
        recall = accuracies(network, sampler, "iwl_band", Evaluation("iwl", owners), episodes)
        copying = accuracies(network, sampler, "icl_band", icl, episodes)
        bands.append({"first_rank": first, "last_rank": last, **copying, "iwl_band_full": recall["iwl_band_full"]})
    metrics = measure(network, sampler, episodes)
    for name, evaluation in (("icl_commonest_pair", COMMONEST_PAIR), ("icl_untrained", Evaluation("icl", UNTRAINED))):
        metrics |= accuracies(network, sampler, name, evaluation, episodes)
    return {
        "steps": trainer.step,
        "seconds": round(seconds, 1),
        "parameters": parameters(config, sampler.layout.labels),
        "flops": trainer.step * flops_per_step(config, sampler.layout.labels),
        "episodes": episodes,
        "metrics": metrics,
        "bands": bands,
    }
