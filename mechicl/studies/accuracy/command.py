"""Print a checkpoint's accuracies, by the frequency rank of the labels."""

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.runner import present


def main(argv: list[str]) -> None:
    args = CheckpointParser("evaluate", __doc__, episodes=2000).parse_args(argv)

    from mechicl.studies.accuracy.study import measure_accuracy

    with opened(args, probing=False) as model:
        accuracies = measure_accuracy(model, args.episodes, args.seed)
    present(accuracies, args, f"{args.checkpoint}: {args.episodes:,} episodes a row, seed {args.seed}.")
