"""Repair the selection failure at inference time, and show what each repair costs in IWL."""

from dataclasses import asdict

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run


def main(argv: list[str]) -> None:
    parser = Parser("repair", __doc__)
    parser.add_analysis_flags(episodes=512)
    help = "runs to show beside it, such as the same recipe with --p-relabel 0.25"
    parser.add_argument("--retrained", nargs="+", default=[], metavar="RUN", help=help)
    analysis.add_figure(parser, "repair")
    args = parser.parse_args(argv)

    from mechicl.failure.repairs import DESCRIPTION, IWL_BUDGET, measure_repairs
    from mechicl.figures.failure import plot_repairs
    from mechicl.runs.loading import load
    from probes.plots import save_figure

    retrained = {name: load(name, device=args.device) for name in args.retrained}
    found = measure_repairs(analysis.open_model(args), args.episodes, args.seed, retrained)
    save_figure(plot_repairs(found), args.out)
    if args.json:
        print_json(analysis.provenance(args) | {"figure": str(args.out), "target": found.target} | asdict(found))
        return
    analysis.print_text(f"{args.checkpoint}: {args.episodes:,} episodes a band (seed {args.seed + 1}). {DESCRIPTION}")
    rows = [
        [point.repair, f"{point.setting or ''}", f"{point.icl}", f"{point.iwl}", "yes" * found.meets_target(point)]
        for point in found.points
    ]
    analysis.print_table(["repair", "setting", "full-output ICL", "IWL", "meets the target"], rows, left=2)
    analysis.print_text(
        "ICL is the mean over the bands of label rank, and IWL is on the ten commonest classes. The target is ICL of "
        f"{found.target:.2f}, halfway to two-choice accuracy ({found.two_choice:.2f}), for at most {IWL_BUDGET} of "
        "IWL."
    )
    print(f"Saved the figure as {args.out}")


if __name__ == "__main__":
    run(main)
