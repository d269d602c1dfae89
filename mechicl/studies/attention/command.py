"""Score every head's attention pattern against chance, or say what one head reads and writes."""

import argparse

from mechicl.cli.checkpoint import CheckpointParser, opened, with_pictures
from mechicl.cli.runner import present
from mechicl.studies.language import command as language


def main(argv: list[str]) -> None:
    if language.is_chosen(argv):
        return language.attention(argv)
    parser = CheckpointParser("attention", __doc__, episodes=512, figure=True)
    parser.epilog = language.HINT
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ablate", action="store_true", help="also ablate the induction heads, more and more at once")
    add("--head", help="instead, draw the QK and OV circuits of this head, such as L1H6")
    parser.add_data("for the pictures of --head")
    parser.add_label_ranks()
    args = parser.parse_args(argv)
    if args.head is None:
        parser.note_ignored(args, "data", "without --head")
        del args.data, args.head
        _survey(args)
    else:
        _one_head(args)


def _one_head(args: argparse.Namespace) -> None:
    from mechicl.studies.head.study import explain_head
    from mechicl.task.layout import band_name

    with opened(args) as model:
        explanation = explain_head(with_pictures(model, args)[0], args.head, args.episodes, args.seed, args.label_ranks)
    heading = (
        f"{args.checkpoint}: {args.head} on {args.episodes:,} episodes of held-out classes, labels "
        f"{'' if args.untrained_labels else 'of rank '}{band_name(args.label_ranks)}, seed {args.seed}."
    )
    present(explanation, args, heading)


def _survey(args: argparse.Namespace) -> None:
    from mechicl.studies.attention.study import survey_heads

    with opened(args) as model:
        survey = survey_heads(model, args.episodes, args.seed, args.label_ranks, args.ablate)
    heading = (
        f"{args.checkpoint}: heads found on {args.episodes:,} episodes of held-out classes (seed {args.seed}), and "
        f"scored on as many others (seed {args.seed + 1}). Chance is what the targets would get if the head spread the "
        "same attention evenly. The score is 0 at chance, and 1 for a head that attends to the targets alone."
    )
    present(survey, args, heading)
