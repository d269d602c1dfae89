"""Score every head's attention pattern against chance, with its copying and composition."""

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json


def main(argv: list[str]) -> None:
    parser = CheckpointParser("attention", __doc__, episodes=512, figure=True)
    parser.add_argument("--ablate", action="store_true", help="also ablate the induction heads, more and more at once")
    parser.add_label_ranks()
    args = parser.parse_args(argv)

    from mechicl.studies.attention.study import survey_heads
    from mechicl.studies.attention.views import plot_survey, show_survey
    from mechicl.text import print_text
    from probes import save_figure

    with opened(args) as model:
        survey = survey_heads(model, args.episodes, args.seed, args.label_ranks, args.ablate)
        save_figure(plot_survey(survey), args.out)
    if args.json:
        print_json(provenance(args, "label_ranks") | {"figure": str(args.out)} | survey.to_dict())
        return
    print_text(
        f"{args.checkpoint}: heads found on {args.episodes:,} episodes of held-out classes (seed {args.seed}), and "
        f"scored on as many others (seed {args.seed + 1}). Chance is what the targets would get if the head spread the "
        "same attention evenly. The score is 0 at chance, and 1 for a head that attends to the targets alone."
    )
    show_survey(survey)
    print(f"Saved the figure as {args.out}")
