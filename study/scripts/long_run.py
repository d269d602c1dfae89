"""Train the paper's 12-layer model on its whole schedule, and record it in study/results/paper-12l as it goes.

``train`` resumes the run. If its folder is missing, it starts from the recorded weights, or else from scratch.
``record`` measures the snapshots that are not recorded yet, and works while the run trains.
"""

import argparse
import json
import os
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from mechicl.cli.command import run as run_command
from mechicl.config import PRESETS, Config, check_range
from mechicl.errors import MechiclError
from mechicl.model.architecture import under
from mechicl.progress import progress, say
from mechicl.runs.folder import RunFolder
from mechicl.runs.matching import check_origin
from mechicl.runs.storage import read_tensors, write_bytes, write_tensors
from mechicl.runs.version import FORMAT
from mechicl.task.evaluations import COMMONEST_PAIR, Evaluation, evaluations, icl_by_band
from mechicl.task.layout import UNTRAINED, Layout
from mechicl.training.inputs import RunInputs
from mechicl.training.options import Options
from mechicl.training.run import Paused, resume, start
from mechicl.training.trainer import Trainer

RECORD = RunFolder(Path(__file__).parents[2] / "study" / "results" / "paper-12l")
CONFIG = PRESETS["paper-28"].override({"heldout_characters": 23, "eval_every": 5000, "snapshots": 100})
EPISODES, SEED = 1000, 0
STEPS_FOR_MOMENTS = 3000
"""Three times the memory of Adam's second moment."""


def measurements(record: RunFolder) -> list[dict[str, Any]]:
    path = record.path / "measurements.jsonl"
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def tests(layout: Layout) -> dict[str, Evaluation]:
    bands = {f"icl_ranks_{first}_{last}": test for (first, last), test in icl_by_band(layout).items()}
    usual = evaluations(layout)
    pairs = {"icl_two_commonest": COMMONEST_PAIR, "icl_two_rarest": usual["icl_01"]}
    recall = {name: usual[name] for name in ("iwl_common", "iwl_rare")}
    return bands | pairs | {"icl_untrained": Evaluation("icl", UNTRAINED)} | recall


def measure(run: RunFolder, step: int, episodes: int) -> dict[str, Any]:
    """Heads are chosen on the episodes of ``SEED + 1``, and every figure comes from those of ``SEED``."""
    # These need TransformerLens, which training does without.
    from mechicl.model.sampling import sample_episodes
    from mechicl.runs.loading import load
    from mechicl.studies.accuracy.study import accuracy
    from mechicl.studies.shared.heads import head_scores, of_head, ranked_heads

    model = load(run.path, step=step)
    layout = model.sampler.layout
    row: dict[str, Any] = {"format": FORMAT, "step": step, "episodes": episodes, "seed": SEED}
    for name, test in tests(layout).items():
        found = asdict(accuracy(model, test, episodes, SEED))
        row[name] = {scoring: _rounded(**found[scoring]) for scoring in ("two_choice", "full", "outside")}
    choosing, scoring = (
        sample_episodes(model, "icl", episodes // 4, seed=seed, label_ranks=layout.middle_ranks())
        for seed in (SEED + 1, SEED)
    )
    for pattern in ("previous-token", "induction"):
        best = ranked_heads(head_scores(model, choosing, pattern), threshold=-1.0)[0]
        score = of_head(head_scores(model, scoring, pattern).select(measure="score"), best)
        row[pattern.replace("-", "_")] = {"head": best, "score": _rounded(score.values, score.low, score.high)}
    return row


def _rounded(value: Any, low: Any, high: Any) -> dict[str, float]:
    return {"value": round(float(value), 4), "low": round(float(low), 4), "high": round(float(high), 4)}


def _write_measurements(record: RunFolder, rows: dict[int, dict[str, Any]]) -> None:
    lines = "".join(json.dumps(rows[step]) + "\n" for step in sorted(rows))
    write_bytes(record.path / "measurements.jsonl", lines.encode())


def _last_shared_step(run: RunFolder, record: RunFolder) -> int:
    """A run that was lost and trained again leaves the record's path, and what was measured after that is not of it."""
    recorded = record.read_metrics() if record.metrics_file.exists() else []
    pairs = takewhile(lambda rows: rows[0]["loss"] == rows[1]["loss"], zip(run.read_metrics(), recorded, strict=False))
    return max((row["step"] for row, _ in pairs), default=0)


def record_run(run: RunFolder, record: RunFolder, weights: bool, episodes: int = EPISODES) -> None:
    record.path.mkdir(parents=True, exist_ok=True)
    record.write_config(replace(run.read_config(), data="omniglot"))
    shared = _last_shared_step(run, record)
    rows = {row["step"]: row for row in measurements(record) if row["step"] <= shared}
    _write_measurements(record, rows)
    record.write_metrics(run.read_metrics())
    for step in sorted(set(run.snapshot_steps()) - rows.keys()):
        say(f"Measuring step {step:,} ...")
        rows[step] = measure(run, step, episodes)
        _write_measurements(record, rows)
    if weights:
        tensors, notes = read_tensors(run.model_file)
        write_tensors(record.model_file, tensors, notes | {"config": notes["config"] | {"data": "omniglot"}})
        say(f"Recorded the weights of step {notes['step']:,}.")


def restore(run: RunFolder, record: RunFolder, data: str, steps: int = STEPS_FOR_MOMENTS) -> None:
    """Makes a run folder that goes on from the recorded weights, at their step of the schedule.

    Adam's moments are too large to record. Starting them at zero would move rare labels' weights far, so they are
    rebuilt on the episodes of the last ``steps`` steps, at a rate of zero. The last row of metrics notes that.
    """
    config = replace(record.read_config(), data=data).anchored()
    (weights, notes), cpu = read_tensors(record.model_file), torch.device("cpu")
    images = RunInputs(config).prepare(cpu)
    check_origin(record, config, images, notes)
    trainer, step = Trainer(config, images, cpu, compile=True), notes["step"]
    trainer.start_from(weights, steps_before=0)
    trainer.step = max(0, step - steps)
    trainer.network.encoder.load_state_dict(under("encoder.", weights))
    trainer.rows = [row for row in record.read_metrics() if row["step"] <= step]
    with progress("Rebuilding Adam's moments", step - trainer.step) as advance:
        while trainer.step < step:
            trainer.advance(rate=0.0)
            advance(1)
    # Batch norm's running averages have moved.
    trainer.network.encoder.load_state_dict(under("encoder.", weights))
    last = trainer.rows[-1]
    # The next row's loss is a mean since the last. The steps of that stretch before the weights were saved are lost.
    trainer.update.loss_sum.fill_(last["loss"] * (step - last["step"]))
    last["moments_rebuilt_at"] = step
    with run.locked():
        images.save(run.path / "images.safetensors")
        trainer.save_state(run.state_file, last["seconds"] * step / last["step"])
        run.write_config(config)


def use_threads(run: RunFolder, threads: int) -> None:
    """A resumed run takes up the threads that its state names. Another number changes the last bits of its sums."""
    check_range("--threads", threads, 1, os.cpu_count() or 1)
    torch.set_num_threads(threads)
    if run.state_file.exists():
        with run.locked():
            tensors, notes = read_tensors(run.state_file)
            write_tensors(run.state_file, tensors, notes | {"threads": threads})


def train(run: RunFolder, record: RunFolder, config: Config, options: Options) -> None:
    if not run.config_file.exists() and record.model_file.exists():
        restore(run, record, config.data)
    with suppress(Paused):
        resume(run.path, options) if run.config_file.exists() else start(config, run.path, options)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m study.scripts.long_run", description=__doc__)
    parser.add_argument("action", choices=("train", "record"))
    parser.add_argument("run", type=Path, help="the run's folder, outside the repository")
    parser.add_argument("--data", default="omniglot", help="for a new folder: a copy of Omniglot, or else the download")
    parser.add_argument("--max-minutes", type=float, help="for train: save and exit after this long")
    parser.add_argument("--threads", type=int, help="for train: go on with this many threads (default: as before)")
    parser.add_argument("--weights", action="store_true", help="for record: also the last saved weights, 9 MB")
    args = parser.parse_args(argv)
    run = RunFolder(args.run.expanduser())
    if run.config_file.exists() and replace(run.read_config(), data=CONFIG.data) != CONFIG:
        raise MechiclError(f"{args.run} is a run of other settings: give the long run's folder, or a new one.")
    if args.action == "record":
        record_run(RunFolder.find(run.path), RECORD, args.weights)
    else:
        if args.threads is not None:
            use_threads(run, args.threads)
        train(run, RECORD, replace(CONFIG, data=args.data), Options(compile=True, max_minutes=args.max_minutes))


if __name__ == "__main__":
    run_command(main)
