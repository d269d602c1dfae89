"""Repair the selection failure, show what each repair costs in IWL, and save the repaired weights."""

from dataclasses import asdict
from pathlib import Path

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json
from mechicl.system import check_writable


def main(argv: list[str]) -> None:
    parser = CheckpointParser("repair", __doc__, episodes=512, figure=True)
    help = "runs to show beside it, such as the same recipe with --p-relabel 0.25"
    parser.add_argument("--retrained", nargs="+", default=[], metavar="RUN", help=help)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the rewritten model, as a new checkpoint")
    help = "the commonest classes that keep their output weights (default: what gives the best ICL for 0.05 of IWL)"
    parser.add_argument("--spared", type=int, metavar="N", help=help)
    args = parser.parse_args(argv)

    from mechicl.runs.folder import RunFolder
    from mechicl.runs.loading import load
    from mechicl.runs.saving import save
    from mechicl.studies.failure.plots import plot_repairs
    from mechicl.studies.failure.tables import repairs_table, rewrite_summary
    from mechicl.studies.repair.comparison import DESCRIPTION, compare_repairs
    from mechicl.studies.repair.rewrite import repaired
    from mechicl.studies.shared.reference import Reference
    from mechicl.text import print_table, print_text
    from probes import save_figure

    if args.save:
        RunFolder(args.save.expanduser()).require_unused("--save")
        check_writable(args.save.expanduser(), folder=True)
    retrained = {name: load(name, device=args.device) for name in args.retrained}
    with opened(args) as model:
        reference = Reference(model, args.seed)
        found = compare_repairs(reference, args.episodes, retrained, args.spared)
        save_figure(plot_repairs(found), args.out)
        if not args.json:
            print_text(f"{args.checkpoint}: {args.episodes:,} episodes a band (seed {args.seed + 1}). {DESCRIPTION}")
            table = repairs_table(found)
            print_table(table.columns, table.rows, left=2)
            print_text(table.caption)
            print_text(rewrite_summary(found))
            print(f"Saved the figure as {args.out}")
        if args.save:
            save(repaired(reference, found.spared), args.save)
    if args.json:
        files = {"figure": str(args.out), "saved": args.save and str(args.save)}
        print_json(provenance(args) | files | {"target": found.target} | asdict(found))
    elif args.save:
        print(f"Saved the rewritten model as {args.save}. Every command opens it with --checkpoint.")
