"""Print a checkpoint's accuracies, by the frequency rank of the labels."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from mechicl.cli.analysis import open_model, print_table, print_text, provenance
from mechicl.cli.command import Parser, print_json, run

if TYPE_CHECKING:
    from mechicl.analysis.accuracy import Accuracy

_NAMES = {"icl": "ICL, held-out classes", "icl_trained": "ICL, trained classes", "iwl": "IWL"}
COLUMNS = ["evaluation", "ranks", "two-choice", "full output", "outside the context"]


def table_row(row: "Accuracy") -> list[str]:
    ranks = f"{row.ranks[0]:,} to {row.ranks[1]:,}" if row.ranks else "labels 0 and 1"
    return [_NAMES[row.kind], ranks, f"{row.two_choice}", f"{row.full}", f"{row.outside}"]


def main(argv: list[str]) -> None:
    parser = Parser("evaluate", __doc__)
    parser.add_analysis_flags(episodes=2000)
    args = parser.parse_args(argv)

    from mechicl.analysis.accuracy import measure_accuracy

    rows = measure_accuracy(open_model(args, probing=False), args.episodes, args.seed)
    if args.json:
        print_json(provenance(args) | {"rows": [asdict(row) for row in rows]})
        return
    print(f"{args.checkpoint}: {args.episodes:,} episodes a row, seed {args.seed}")
    print_table(COLUMNS, map(table_row, rows), left=2)
    print_text(
        "Ranks are the labels' for ICL and the classes' for IWL; 1 is the commonest, and labels 0 and 1 are the two "
        "rarest. Two-choice sets the right label against another from the context (chance 0.5). Full output takes the "
        "top of all labels, and the last column is how often that is not in the context, as a right IWL answer never "
        "is. The 95% intervals resample characters and label pairs for ICL, and classes for IWL."
    )


if __name__ == "__main__":
    run(main)
