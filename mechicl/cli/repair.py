"""Repair the selection failure at inference time, and show what each repair costs in IWL."""

from dataclasses import asdict

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json


def main(argv: list[str]) -> None:
    parser = CheckpointParser("repair", __doc__, episodes=512, figure=True)
    help = "runs to show beside it, such as the same recipe with --p-relabel 0.25"
    parser.add_argument("--retrained", nargs="+", default=[], metavar="RUN", help=help)
    args = parser.parse_args(argv)

    from mechicl.analysis.failure.repairs import DESCRIPTION, measure_repairs
    from mechicl.runs.loading import load
    from mechicl.views.failure import plot_repairs
    from mechicl.views.failure_tables import show_repairs
    from mechicl.views.text import print_text
    from probes import save_figure

    retrained = {name: load(name, device=args.device) for name in args.retrained}
    with opened(args) as model:
        found = measure_repairs(model, args.episodes, args.seed, retrained)
        save_figure(plot_repairs(found), args.out)
    if args.json:
        print_json(provenance(args) | {"figure": str(args.out), "target": found.target} | asdict(found))
        return
    print_text(f"{args.checkpoint}: {args.episodes:,} episodes a band (seed {args.seed + 1}). {DESCRIPTION}")
    show_repairs(found)
    print(f"Saved the figure as {args.out}")
