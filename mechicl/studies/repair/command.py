"""Repair the selection failure, show what each repair costs in IWL, and save the repaired weights."""

from pathlib import Path

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.runner import present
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
    from mechicl.studies.repair.result import DESCRIPTION
    from mechicl.studies.repair.rewrite import repaired
    from mechicl.studies.repair.study import compare_repairs
    from mechicl.studies.shared.reference import Reference
    from mechicl.text import print_text

    if args.save:
        RunFolder(args.save.expanduser()).require_unused("--save")
        check_writable(args.save.expanduser(), folder=True)
    retrained = {name: load(name, device=args.device) for name in args.retrained}
    with opened(args) as model:
        reference = Reference(model, args.seed)
        repairs = compare_repairs(reference, args.episodes, retrained, args.spared)
        heading = f"{args.checkpoint}: {args.episodes:,} episodes a band (seed {args.seed + 1}). {DESCRIPTION}"
        try:
            if args.save:
                save(repaired(reference, repairs.spared), args.save)
        finally:
            present(repairs, args, heading)
    if args.save and not args.json:
        print_text(f"Saved the rewritten model as {args.save}. Every command opens it with --checkpoint.")
