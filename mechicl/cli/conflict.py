"""Set memory against the context: which wins, in which layer, and whether a small intervention can choose."""

from dataclasses import asdict

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json


def main(argv: list[str]) -> None:
    parser = CheckpointParser("conflict", __doc__, episodes=512, figure=True)
    parser.add_number("--dial-steps", 150, 0, 10_000, "gradient steps for each candidate of the dial; 0 leaves it out")
    args = parser.parse_args(argv)

    from mechicl.studies.conflict.plots import plot_conflict
    from mechicl.studies.conflict.study import study_conflict
    from mechicl.studies.conflict.tables import TABLES
    from mechicl.text import print_table, print_text
    from probes import save_figure

    with opened(args) as model:
        study = study_conflict(model, args.episodes, args.seed, args.dial_steps)
        save_figure(plot_conflict(study), args.out)
    if args.json:
        print_json(provenance(args, "dial_steps") | {"figure": str(args.out)} | asdict(study))
        return
    print_text(f"{args.checkpoint}: {args.episodes:,} episodes a row (seed {args.seed + 1}), with 95% intervals.")
    for table in (make(study) for make in TABLES):
        if table.caption:
            print()
            print_text(table.caption)
        if table.rows:
            print_table(table.columns, table.rows)
    print(f"Saved the figure as {args.out}")
