"""Measure a run's snapshots, and record them with its settings and metrics. It works while the run trains.

Snapshots that are recorded already are not measured again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from mechicl import head_scores, load, sample_episodes
from mechicl.cli.command import run as run_command
from mechicl.config import CHECKPOINTS, Config, check_range
from mechicl.errors import MechiclError
from mechicl.progress import say
from mechicl.runs.folder import RunFolder
from mechicl.runs.storage import write_bytes
from mechicl.runs.version import FORMAT
from mechicl.studies.accuracy.study import accuracy
from mechicl.studies.shared.heads import of_head, ranked_heads
from mechicl.task.evaluations import COMMONEST_PAIR, Evaluation, evaluations, icl_by_band
from mechicl.task.layout import UNTRAINED, Layout

EPISODES = 1000
SEED = 0


def measurements(record: RunFolder) -> list[dict[str, Any]]:
    path = record.path / "measurements.jsonl"
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def tests(layout: Layout) -> dict[str, Evaluation]:
    bands = {f"icl_ranks_{first}_{last}": test for (first, last), test in icl_by_band(layout).items()}
    usual = evaluations(layout)
    return bands | {
        "icl_commonest_pair": COMMONEST_PAIR,
        "icl_01": usual["icl_01"],
        "icl_untrained": Evaluation("icl", UNTRAINED),
        "iwl_common": usual["iwl_common"],
        "iwl_rare": usual["iwl_rare"],
    }


def measure(run: RunFolder, step: int, episodes: int) -> dict[str, Any]:
    """Heads are chosen on the episodes of ``SEED + 1``, and every figure comes from those of ``SEED``."""
    model = load(run.path, step=step)
    layout = model.sampler.layout
    row: dict[str, Any] = {"format": FORMAT, "step": step, "episodes": episodes, "seed": SEED}
    for name, test in tests(layout).items():
        found = accuracy(model, test, episodes, SEED)
        estimates = {"two_choice": found.two_choice, "full": found.full, "outside": found.outside}
        row[name] = {scoring: _rounded(each.value, each.low, each.high) for scoring, each in estimates.items()}
    if model.config.architecture != "transformer":
        return row
    choosing = sample_episodes(model, "icl", episodes // 4, seed=SEED + 1, label_ranks=layout.middle_ranks())
    scoring = sample_episodes(model, "icl", episodes // 4, seed=SEED, label_ranks=layout.middle_ranks())
    for pattern in ("previous-token", "induction"):
        best = ranked_heads(head_scores(model, choosing, pattern), threshold=-1.0)[0]
        score = of_head(head_scores(model, scoring, pattern).select(measure="score"), best)
        row[pattern.replace("-", "_")] = {"head": best, "score": _rounded(score.values, score.low, score.high)}
    return row


def _rounded(value: Any, low: Any, high: Any) -> dict[str, float]:
    return {"value": round(float(value), 4), "low": round(float(low), 4), "high": round(float(high), 4)}


def _without_paths(config: Config) -> Config:
    return config.override({name: Path(getattr(config, name)).name for name in ("data", *CHECKPOINTS)})


def _require_same_run(run: RunFolder, record: RunFolder) -> None:
    """A run that was lost and trained again has the same settings, and may yet take another path."""
    if not record.config_file.exists():
        return
    rows = zip(run.read_metrics(), record.read_metrics(), strict=False)
    same_path = all(ours["loss"] == recorded["loss"] for ours, recorded in rows)
    if record.images_file.exists() or record.read_config() != _without_paths(run.read_config()) or not same_path:
        raise MechiclError(f"{record.path} is not the record of {run.path}: give that, or a new folder.")


def record_run(run: RunFolder, record: RunFolder, episodes: int = EPISODES) -> None:
    _require_same_run(run, record)
    record.path.mkdir(parents=True, exist_ok=True)
    record.write_metrics(run.read_metrics())
    record.write_config(_without_paths(run.read_config()))
    rows = {row["step"]: row for row in measurements(record)}
    for step in sorted(set(run.snapshot_steps()) - rows.keys()):
        say(f"Measuring step {step:,} ...")
        rows[step] = measure(run, step, episodes)
        lines = "".join(json.dumps(rows[each]) + "\n" for each in sorted(rows))
        write_bytes(record.path / "measurements.jsonl", lines.encode())


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m study.scripts.long_run", description=__doc__)
    parser.add_argument("run", type=Path, help="a run's folder, which is only read")
    parser.add_argument("record", type=Path, help="the folder of its record, such as study/results/paper-12l")
    parser.add_argument("--episodes", type=int, default=EPISODES, help="of each accuracy (default: %(default)s)")
    args = parser.parse_args(argv)
    check_range("--episodes", args.episodes, 8, 100_000)
    record_run(RunFolder.find(args.run), RunFolder(args.record.expanduser()), args.episodes)


if __name__ == "__main__":
    run_command(main)
