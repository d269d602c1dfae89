"""Score every head's attention pattern against chance, with its copying and composition."""

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.runner import present


def main(argv: list[str]) -> None:
    parser = CheckpointParser("attention", __doc__, episodes=512, figure=True)
    parser.add_argument("--ablate", action="store_true", help="also ablate the induction heads, more and more at once")
    parser.add_label_ranks()
    args = parser.parse_args(argv)

    from mechicl.studies.attention.study import survey_heads

    with opened(args) as model:
        survey = survey_heads(model, args.episodes, args.seed, args.label_ranks, args.ablate)
    heading = (
        f"{args.checkpoint}: heads found on {args.episodes:,} episodes of held-out classes (seed {args.seed}), and "
        f"scored on as many others (seed {args.seed + 1}). Chance is what the targets would get if the head spread the "
        "same attention evenly. The score is 0 at chance, and 1 for a head that attends to the targets alone."
    )
    present(survey, args, heading)
