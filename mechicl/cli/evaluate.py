"""Print a checkpoint's accuracies, by the frequency rank of the labels."""

from dataclasses import asdict

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json


def main(argv: list[str]) -> None:
    args = CheckpointParser("evaluate", __doc__, episodes=2000).parse_args(argv)

    from mechicl.studies.accuracy.study import measure_accuracy
    from mechicl.studies.accuracy.tables import accuracy_table
    from mechicl.text import print_table, print_text

    with opened(args, probing=False) as model:
        rows = measure_accuracy(model, args.episodes, args.seed)
    if args.json:
        print_json(provenance(args) | {"rows": [asdict(row) for row in rows]})
        return
    table = accuracy_table(rows)
    print(f"{args.checkpoint}: {args.episodes:,} episodes a row, seed {args.seed}")
    print_table(table.columns, table.rows, left=2)
    print_text(table.caption)
