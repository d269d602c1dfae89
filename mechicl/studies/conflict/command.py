"""Set memory against the context: which wins, in which layer, and who the rivals are."""

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.runner import present


def main(argv: list[str]) -> None:
    args = CheckpointParser("conflict", __doc__, episodes=512, figure=True).parse_args(argv)

    from mechicl.studies.conflict.study import study_conflict

    with opened(args) as model:
        study = study_conflict(model, args.episodes, args.seed)
    heading = f"{args.checkpoint}: {args.episodes:,} episodes a row (seed {args.seed + 1}), with 95% intervals."
    present(study, args, heading)
