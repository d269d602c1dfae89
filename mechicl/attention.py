"""Score every head's attention pattern against chance, with its copying and composition."""

from typing import TYPE_CHECKING

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run

if TYPE_CHECKING:
    from mechicl.analysis.survey import HeadSurvey

_MOST_ROWS = 8


def main(argv: list[str]) -> None:
    parser = Parser("attention", __doc__)
    parser.add_analysis_flags(episodes=512)
    parser.add_argument("--ablate", action="store_true", help="also ablate the induction heads, more and more at once")
    analysis.add_label_ranks(parser)
    analysis.add_figure(parser, "attention")
    args = parser.parse_args(argv)

    from mechicl.analysis.survey import survey_heads
    from mechicl.figures.heads import plot_survey
    from probes.plots import save_figure

    model = analysis.open_model(args)
    args.label_ranks = analysis.label_ranks(args, model)
    survey = survey_heads(model, args.episodes, args.seed, args.label_ranks, args.ablate)
    save_figure(plot_survey(survey), args.out)
    if args.json:
        print_json(analysis.provenance(args, "label_ranks") | {"figure": str(args.out)} | survey.to_dict())
        return
    analysis.print_text(
        f"{args.checkpoint}: heads found on {args.episodes:,} episodes of held-out classes (seed {args.seed}), and "
        f"scored on as many others (seed {args.seed + 1}). Chance is what the targets would get if the head spread the "
        "same attention evenly. The score is 0 at chance, and 1 for a head that attends to the targets alone."
    )
    _show_patterns(survey)
    _show_ablation(survey)
    print(f"Saved the figure as {args.out}")


def _show_patterns(survey: "HeadSurvey") -> None:
    from mechicl.analysis.heads import ROLE_THRESHOLD, of_head
    from mechicl.episodes.patterns import PATTERNS

    for pattern, heads in survey.roles.items():
        print(f"\n{pattern.capitalize()} attention, {PATTERNS[pattern]}.")
        listed = f"; here are the first {_MOST_ROWS}" if len(heads) > _MOST_ROWS else ""
        print(f"Heads that scored {ROLE_THRESHOLD} or more in the search: {len(heads) or 'none'}{listed}.")
        columns, rows = ["head", "attention", "chance", "score [95% interval]"], []
        for head in heads[:_MOST_ROWS]:
            measures = of_head(survey.scores[pattern], head)
            attention, chance, _ = measures.values.tolist()
            rows.append(
                [head, f"{attention:.2f}", f"{chance:.2f}", analysis.interval(measures.select(measure="score"))]
            )
            if pattern == "induction":
                rows[-1] += [f"{of_head(survey.copying, head).values:z.2f}", _strongest_writer(survey, head)]
        if rows:
            analysis.print_table(columns + ["OV copying", "top K-composition"] * (pattern == "induction"), rows)


def _strongest_writer(survey: "HeadSurvey", head: str) -> str:
    writers = survey.composition["k"].select(reader=head).to_frame()
    if writers.empty:
        return ""
    best = writers.loc[writers["value"].idxmax()]
    return f"{best['value']:.2f} from {best['writer']}"


def _show_ablation(survey: "HeadSurvey") -> None:
    if not survey.ablation:
        return
    print("Accuracy with the best induction heads mean-ablated together, beside as many random heads.")
    cells = [(curve, group) for curve in survey.ablation.values() for group in ("ranked", "random")]
    rows = [
        [str(size), *(analysis.interval(curve.select(group=group, size=size)) for curve, group in cells)]
        for size in survey.ablation["icl"].axes["size"]
    ]
    analysis.print_table(["heads", "ICL, induction", "ICL, random", "IWL, induction", "IWL, random"], rows)


if __name__ == "__main__":
    run(main)
