"""Where a sweep's jobs run: in local processes, or as a Slurm job array."""

import os
import shutil
import signal
import subprocess
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import submitit
import torch
from filelock import FileLock
from submitit.core.utils import FailedJobError, FailedSubmissionError

from mechicl.config import Config
from mechicl.devices import resolve_device
from mechicl.errors import MechiclError
from mechicl.runs.storage import write_bytes
from mechicl.sweeps.job import Job
from mechicl.sweeps.store import Store
from mechicl.training.memory import require_memory
from mechicl.training.options import Options

_NO_TIME_LIMIT = 10**7
_SLURM_DEFAULTS = {"time": "60", "cpus-per-task": "1", "mem": "4G"}
_SECONDS_BETWEEN_QUERIES = 5


class Executor(Protocol):
    def check(self, configs: list[Config]) -> None:
        """Refuses runs that it could not hold."""

    def submit(self, configs: Mapping[str, Config]) -> None:
        """Takes on these runs, by key."""

    def unfinished(self) -> set[str]:
        """The keys whose jobs are waiting or running."""

    def log_of(self, key: str) -> str: ...

    def leave(self) -> str:
        """Called when the user interrupts. Says what became of the jobs."""


class Local:
    """A process for each run, ``workers`` at a time: by default one for each GPU, or else one for each core."""

    def __init__(self, store: Store, options: Options, workers: int | None) -> None:
        if os.name != "posix":
            raise MechiclError("submitit's processes need Linux or macOS: on Windows, run the sweep under WSL.")
        device = resolve_device(options.device)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        self.devices = [f"cuda:{index}" for index in range(gpus)] if str(device) == "cuda" else [str(device)]
        self.workers = workers or (cores if device.type == "cpu" else len(self.devices))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
        threads = max(1, min(cores // self.workers, torch.get_num_threads()))
        self.template = Job(Config(), store, options, threads, visible)
        self.waiting: dict[str, Config] = {}
        self.jobs: dict[str, submitit.Job[None]] = {}
        self.slots: dict[int, str] = {}

    def check(self, configs: list[Config]) -> None:
        for config in configs:
            require_memory(config, torch.device(self.devices[0]))

    def submit(self, configs: Mapping[str, Config]) -> None:
        self.alive = FileLock(self.template.store.logs / f"driver-{uuid.uuid4().hex}.lock")
        self.alive.acquire()
        self.template = replace(self.template, driver=Path(self.alive.lock_file))
        self.executor = submitit.LocalExecutor(self.template.store.logs)
        self.executor.update_parameters(timeout_min=_NO_TIME_LIMIT)
        self.waiting |= configs

    def unfinished(self) -> set[str]:
        self.slots = {slot: key for slot, key in self.slots.items() if not self.jobs[key].done()}
        free = [slot for slot in range(self.workers) if slot not in self.slots]
        for slot, key in zip(free, list(self.waiting), strict=False):
            options = replace(self.template.options, device=self.devices[slot % len(self.devices)])
            job = replace(self.template, config=self.waiting.pop(key), options=options)
            # submitit's controller inherits this. On Ctrl-C it would kill the job before the job could save.
            previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
            try:
                self.jobs[key] = self.executor.submit(job)
                self.slots[slot] = key
            finally:
                signal.signal(signal.SIGINT, previous)
        return {*self.waiting, *self.slots.values()}

    def log_of(self, key: str) -> str:
        return str(self.jobs[key].paths.stderr)

    def leave(self) -> str:
        self.waiting.clear()
        while running := self.unfinished():
            for key in running:
                with suppress(ProcessLookupError):
                    os.kill(int(self.jobs[key].job_id), signal.SIGTERM)
            time.sleep(1)
        return "The runs in progress are saved."


class Slurm:
    """One job array. Jobs that an earlier call left in the queue are watched, and not submitted again."""

    def __init__(self, store: Store, options: Options, workers: int | None, flags: Mapping[str, str]) -> None:
        if not (shutil.which("sbatch") and shutil.which("squeue")):
            raise MechiclError("--executor slurm needs sbatch and squeue: run it on a login node, or leave it out.")
        self.store = store
        self.options = options
        self.workers = workers
        self.flags = _SLURM_DEFAULTS | dict(flags)
        if self.flags.keys() & {"mem-per-cpu", "mem-per-gpu"} and "mem" not in flags:
            del self.flags["mem"]
        for name in ("time", "cpus-per-task"):
            if not self.flags[name].isdecimal() or not int(self.flags[name]):
                unit = "minutes" if name == "time" else "cores"
                raise MechiclError(f"--slurm {name}={self.flags[name]} is not a number of {unit}: give a whole one.")
        self.ids: dict[str, str] = {}
        self._queue = self._ask()
        self._asked = time.monotonic()

    def check(self, configs: list[Config]) -> None:
        """The nodes' memory is not known here."""

    def submit(self, configs: Mapping[str, Config]) -> None:
        for key in configs:
            if (record := self.store.logs / f"{key}.job").exists() and record.read_text() in self._queue:
                self.ids[key] = record.read_text()
        if not (new := [key for key in configs if key not in self.ids]):
            return
        flags = dict(self.flags)
        minutes = int(flags.pop("time"))
        cores = int(flags.pop("cpus-per-task"))
        executor = submitit.SlurmExecutor(self.store.logs, max_num_timeout=1000)
        executor.update_parameters(
            job_name="mechicl",
            time=minutes,
            cpus_per_task=cores,
            signal_delay_s=min(90, 15 * minutes),
            array_parallelism=self.workers or len(new),
            additional_parameters=_sbatch_flags(flags),
        )
        try:
            jobs = executor.submit_array([Job(configs[key], self.store, self.options, cores) for key in new])
        except (FailedJobError, FailedSubmissionError) as error:
            raise MechiclError(f"Slurm refused the jobs ({' '.join(str(error).split())}): adjust --slurm.") from error
        for key, job in zip(new, jobs, strict=True):
            self.ids[key] = job.job_id
            write_bytes(self.store.logs / f"{key}.job", job.job_id.encode())
        self._queue |= set(self.ids.values())

    def unfinished(self) -> set[str]:
        if time.monotonic() - self._asked > _SECONDS_BETWEEN_QUERIES:
            # A busy controller may not answer, and then the jobs are as they were.
            with suppress(MechiclError):
                self._queue = self._ask()
            self._asked = time.monotonic()
        return {key for key, job in self.ids.items() if job in self._queue}

    def log_of(self, key: str) -> str:
        return str(self.store.logs / f"{self.ids[key]}_0_log.err")

    def leave(self) -> str:
        arrays = sorted({job.partition("_")[0] for job in self.ids.values()})
        return f"The jobs stay in Slurm's queue; scancel {' '.join(arrays)} would stop them."

    def _ask(self) -> set[str]:
        """By squeue, since submitit's own way needs an accounting database, which not every cluster has."""
        done = subprocess.run(
            ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"], capture_output=True, text=True
        )
        if done.returncode:
            raise MechiclError(f"Slurm does not answer ({' '.join(done.stderr.split())}): check it with sinfo.")
        return set(done.stdout.split())


def _sbatch_flags(flags: Mapping[str, str]) -> dict[str, str | bool]:
    """A flag that is ``true`` or has no value is a bare switch, and one that is ``false`` is left out."""
    kept = {name: value for name, value in ({"requeue": ""} | dict(flags)).items() if value.lower() != "false"}
    return {name: value.lower() in ("", "true") or value for name, value in kept.items()}
