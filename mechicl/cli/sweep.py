"""Run one of the paper's studies, or your own grid, and draw its figure."""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mechicl.cli.command import Parser, print_json
from mechicl.cli.config_file import parse_with_config
from mechicl.cli.settings import EXECUTORS, add_settings, axis, given_options, given_settings
from mechicl.config import PRESETS, check_range, parse_setting
from mechicl.errors import MechiclError
from mechicl.sweeps.plan import Run, choose, plan
from mechicl.sweeps.studies import studies
from mechicl.text import printable


class _RunsFailed(MechiclError):
    exit_status = 1


def _parser() -> Parser:
    parser = Parser("sweep", __doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s [STUDY ...] [--grid SETTING=A,B] [options] [settings]"
    parser.epilog = "studies:\n" + "\n".join(f"  {name:<14}{s.question}" for name, s in studies("quick").items())
    add = parser.add_argument
    add("studies", nargs="*", metavar="STUDY", help="those listed below; all is those of the paper and its controls")
    add("--grid", action="append", type=axis, metavar="SETTING=A,B", help="as in alpha=0,1; may be repeated")
    add("--seeds", type=int, metavar="N", help="seeds of each condition, from --seed (default: 3; 1 for the longest)")
    add("--preset", choices=PRESETS, help="the scale of every run (default: quick)")
    add("--out", type=Path, help="the folder of the runs, shared among studies (default: runs/sweep-PRESET)")
    add("--results", type=Path, metavar="FOLDER", help="the folder of the tables and figures (default: OUT/results)")
    help = "a function of each finished run's model, for a column of the tables; may be repeated"
    add("--metric", action="append", metavar="MODULE:FUNCTION", help=help)
    add("--executor", choices=EXECUTORS, help="local processes, or a Slurm job array (default: local)")
    add("--workers", type=int, metavar="N", help="runs at a time (default: one a core or GPU; under Slurm, all)")
    add("--slurm", action="append", metavar="FLAG=VALUE", help="for sbatch, as in partition=gpu; may be repeated")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--dry-run", action="store_true", help="list the runs, without reading the data or training")
    only.add_argument("--plot-only", action="store_true", help="redraw from the tables in --results, and train nothing")
    add_settings(parser, "These override the study's. The values of train's quick preset are in brackets.")
    return parser


def _axes(specifications: list[tuple[str, list[str]]], settings: dict[str, Any]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for name, values in specifications:
        if not values:
            raise MechiclError(f"--grid {name} has no values: write it as in --grid alpha=0,0.5,1.")
        if name in axes or name in settings:
            raise MechiclError(f"{name} is given twice: list all its values in one --grid, or in none.")
        axes[name] = [parse_setting(name, value) for value in values]
    return axes


def _train(args: argparse.Namespace, runs: list[Run], out: Path, results: Path) -> dict[Run, str]:
    from mechicl.sweeps.driver import run_sweep
    from mechicl.sweeps.executors import Local, Slurm
    from mechicl.sweeps.own_metrics import import_metrics
    from mechicl.sweeps.store import Store

    store = Store(out.resolve())
    options = given_options(args)
    metrics = import_metrics(args.metric or [])
    if args.executor != "slurm":
        return run_sweep(runs, store, Local(store, options, args.workers), results, metrics)
    given = (text.lstrip("-").partition("=") for text in args.slurm or [])
    flags = {name.replace("_", "-"): value for name, _, value in given}
    return run_sweep(runs, store, Slurm(store, options, args.workers, flags), results, metrics)


def main(argv: list[str]) -> None:
    args = parse_with_config(_parser(), argv)
    preset = args.preset or "quick"
    settings = given_settings(args)
    axes = _axes(args.grid or [], settings)
    if not (args.studies or axes or args.plot_only):
        raise MechiclError(f"Name a study ({', '.join(studies(preset))} or all), or give your own --grid.")
    if args.slurm and args.executor != "slurm":
        raise MechiclError("--slurm passes flags to sbatch: add --executor slurm.")
    for flag in ("seeds", "workers"):
        if getattr(args, flag) is not None:
            check_range(f"--{flag}", getattr(args, flag), 1, 10_000)
    chosen = choose(args.studies, preset, later=args.plot_only)
    runs = [run for name, study in chosen.items() for run in plan(name, study, preset, settings, axes, args.seeds)]
    for name, study in chosen.items():
        for key in study.fixed.keys() & {*axes, *settings}:
            print(f"The study {name} always has {key} = {study.fixed[key]}, whatever the flags say.", file=sys.stderr)
    if "decay_on" in {*axes, *settings} and not any(run.config.weight_decay for run in runs):
        print("--decay-on has no effect without --weight-decay.", file=sys.stderr)
    out = (args.out or Path("runs", f"sweep-{preset}")).expanduser()
    results = (args.results or out / "results").expanduser()
    if args.dry_run:
        if args.json:
            print_json({"runs": [{"study": run.study, "run": run.key, "config": asdict(run.config)} for run in runs]})
        else:
            for run in runs:
                print(printable(f"{run.key}  {run.config.steps:>9,} steps  {run}"))
        return
    failed = {} if args.plot_only else _train(args, runs, out, results)

    from mechicl.sweeps.own_metrics import column_of
    from mechicl.sweeps.tables import Tables
    from mechicl.sweeps.views.tables import as_json, draw, show

    tables = Tables.read(results)
    figures = draw(chosen, tables, results)
    missing = [name for name in chosen if name not in figures]
    if args.plot_only and missing and not (figures and "all" in args.studies):
        raise MechiclError(f"{results} has no runs of {missing[0]}: leave --plot-only out, or give other --results.")
    if args.json:
        failures = [{"run": run.key, "name": str(run), "cause": cause} for run, cause in failed.items()]
        print_json({"results": str(results), "studies": as_json(tables, figures), "failed": failures})
    else:
        show(chosen, tables, figures, [column_of(name) for name in args.metric or []])
    if failed:
        causes = "".join(f"\n  {run}: {cause}" for run, cause in failed.items())
        raise _RunsFailed(f"These runs failed, and the same command tries them again:{causes}")
