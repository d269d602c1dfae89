"""Find out why a checkpoint answers with labels that are not in its context."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from mechicl.cli.checkpoint import CheckpointParser, figure_path, opened, provenance
from mechicl.cli.command import print_json
from mechicl.config import check_range

if TYPE_CHECKING:
    from mechicl.model.hooked import HookedModel


def main(argv: list[str]) -> None:
    parser = CheckpointParser("explain", __doc__, episodes=512, figure=True)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--diagram", type=figure_path, metavar="FILE", help="also save the figure's diagram by itself")
    help = "instead, forecast single labels from the weights and measure them (default: 64 labels)"
    add("--forecast", type=int, nargs="?", const=64, metavar="LABELS", help=help)
    add("--training", action="store_true", help="instead, trace the factors over the run, and find what moves them")
    args = parser.parse_args(argv)
    if args.forecast is not None:
        check_range("--forecast", args.forecast, 8, 10_000)
    with opened(args) as model:
        (_forecast if args.forecast else _training if args.training else _explain)(model, args)
    if not args.json:
        print(f"\nSaved the figure as {args.out}")


def _explain(model: "HookedModel", args: argparse.Namespace) -> None:
    from mechicl.studies.failure.findings import explain_failure
    from mechicl.studies.failure.plots import plot_explanation, plot_mechanism
    from mechicl.studies.failure.tables import accuracy_by_band, evidence_tables, methods
    from mechicl.studies.failure.verdict import causes, counts, sole_cause, verdict
    from mechicl.text import print_table, print_text
    from probes import save_figure

    explanation = explain_failure(model, args.episodes, args.seed)
    save_figure(plot_explanation(explanation), args.out)
    if args.diagram:
        save_figure(plot_mechanism(explanation), args.diagram)
    failing = [finding for finding in explanation.findings if finding.effects]
    if args.json:
        summary = {
            "figure": str(args.out),
            "verdict": verdict(explanation),
            "causes": {each.band: causes(each) for each in failing},
            "sole_cause": {each.band: sole_cause(each) for each in failing},
            "counts": {
                each.band: [name for name, effect in each.effects.items() if counts(effect)] for each in failing
            },
        }
        print_json(provenance(args) | summary | asdict(explanation))
        return
    print_text(
        f"{args.checkpoint}: {len(explanation.induction_heads)} induction heads (seed {args.seed}), and "
        f"{args.episodes:,} other episodes of held-out classes a band (seed {args.seed + 1}). The 95% intervals "
        "resample characters and label pairs."
    )
    print()
    for table in (accuracy_by_band(explanation), *(evidence_tables(explanation) if failing else ())):
        print_text(table.caption)
        print_table(table.columns, table.rows)
    for line in methods(explanation):
        print_text(line)
    print("\nVerdict")
    for line in verdict(explanation):
        print_text(line)


def _forecast(model: "HookedModel", args: argparse.Namespace) -> None:
    from mechicl.studies.failure.plots import plot_forecast
    from mechicl.studies.failure.tables import forecast_summary
    from mechicl.studies.forecast.check import check_forecast
    from mechicl.text import print_table, print_text
    from probes import save_figure

    check = check_forecast(model, args.forecast, args.episodes, args.seed)
    save_figure(plot_forecast(check), args.out)
    if args.json:
        found = asdict(check)
        renamed = {"forecast_spearman": found["correlation"], "baseline_spearman": found["rank_correlation"]}
        renamed |= {"forecast_error": check.forecast_error, "baseline_error": check.baseline_error}
        print_json(provenance(args) | {"figure": str(args.out)} | renamed | found)
        return
    rows = zip(check.ranks, check.forecast, check.measured, strict=True)
    print_table(
        ["label rank", "forecast", "measured"], ([f"{rank:,}", f"{a:.2f}", f"{b:.2f}"] for rank, a, b in rows), 0
    )
    print_text(f"{args.checkpoint}: {forecast_summary(check)}")


def _training(_: "HookedModel", args: argparse.Namespace) -> None:
    from mechicl.studies.failure.plots import plot_history
    from mechicl.studies.failure.tables import history_tables
    from mechicl.studies.history.snapshots import trace_training
    from mechicl.text import print_table, print_text
    from probes import save_figure

    options = {"step": args.step, "device": args.device, "clamps": not args.no_clamps}
    history = trace_training(args.checkpoint, args.episodes, args.seed, **options)
    save_figure(plot_history(history), args.out)
    if args.json:
        print_json(provenance(args) | {"figure": str(args.out)} | asdict(history))
        return
    if len(history.snapshots) == 1:
        print_text(f"{args.checkpoint} has no earlier snapshots, so the factors are those of one step.")
    for table in history_tables(history):
        print_text(table.caption)
        print_table(table.columns, table.rows)
