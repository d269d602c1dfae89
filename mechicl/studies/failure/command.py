"""Find out why a checkpoint answers from outside its context, or why it gave one answer."""

import argparse

from mechicl.cli.checkpoint import DEFAULT_CHECKPOINT, CheckpointParser, figure_path, opened
from mechicl.cli.runner import present
from mechicl.config import check_range
from mechicl.studies.episode.command import EPISODE_HELP, explain_one
from mechicl.text import print_text

_OF_THE_FINDINGS = "omniglot-paper-12l"


def main(argv: list[str]) -> None:
    parser = CheckpointParser("explain", __doc__, episodes=512, figure=True)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--diagram", type=figure_path, metavar="FILE", help="also save the figure's diagram by itself")
    add("--program", action="store_true", help="instead, write the model as a page of equations, and test those")
    help = "instead, forecast single labels' accuracy, and measure it (default: 64 labels, of all ranks)"
    add("--forecast", type=int, nargs="?", const=64, metavar="LABELS", help=help)
    add("--training", action="store_true", help="instead, trace the factors over the run, and find what moves them")
    add("--episode", metavar="WHICH", help=EPISODE_HELP)
    parser.add_label_ranks()
    parser.add_data("for the pictures of --episode")
    args = parser.parse_args(argv)
    if args.episode is not None:
        explain_one(args)
        return
    forecast_ranks = args.label_ranks if args.forecast is not None else None
    for flag in ("episode", "label_ranks", "untrained_labels", "data"):
        if flag != "label_ranks" or forecast_ranks is None:
            parser.note_ignored(args, flag, "without --episode")
        delattr(args, flag)
    if args.forecast is not None:
        check_range("--forecast", args.forecast, 8, 10_000)
        _forecast(args, forecast_ranks)
    elif args.program:
        _program(args)
    elif args.training:
        _training(args)
    else:
        _explain(args)


def _explain(args: argparse.Namespace) -> None:
    from mechicl.studies.failure.study import explain_failure

    with opened(args) as model:
        explanation = explain_failure(model, args.episodes, args.seed)
    heading = f"{args.checkpoint}: {args.episodes:,} episodes of held-out classes a band (seed {args.seed + 1})."
    figures = {args.out: explanation.figure}
    if args.diagram:
        figures[args.diagram] = explanation.diagram
    present(explanation, args, heading, figures)
    if args.checkpoint == DEFAULT_CHECKPOINT and not args.json:
        print_text(f"The findings are about another model: python -m mechicl.explain --checkpoint {_OF_THE_FINDINGS}")


def _forecast(args: argparse.Namespace, ranks: list[int] | None) -> None:
    from mechicl.studies.forecast.check import check_forecast

    with opened(args) as model:
        check = check_forecast(
            model, args.forecast, args.episodes, args.seed, label_ranks=(ranks[0], ranks[1]) if ranks else None
        )
    present(check, args, f"{args.checkpoint}: a forecast (seed {args.seed}), and its check.")


def _program(args: argparse.Namespace) -> None:
    from mechicl.studies.program.check import check_program

    with opened(args) as model:
        check = check_program(model, args.episodes, args.seed)
    heading = (
        f"{args.checkpoint}: its program (seed {args.seed}), on {args.episodes:,} episodes of held-out classes a band, "
        f"and eight times as many over all ranks (seed {args.seed + 1}). mechicl.fit_program gives its equations."
    )
    present(check, args, heading)


def _training(args: argparse.Namespace) -> None:
    from mechicl.studies.history.study import trace_training

    with opened(args):
        history = trace_training(
            args.checkpoint, args.episodes, args.seed, step=args.step, device=args.device, clamps=not args.no_clamps
        )
    present(history, args, f"{args.checkpoint}: {args.episodes:,} episodes a band and snapshot (seed {args.seed + 1}).")
