"""Find a small circuit that keeps the in-context answer, and test it on fresh episodes."""

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json
from mechicl.episodes.kinds import COUNTERFACTUALS
from mechicl.errors import MechiclError


def main(argv: list[str]) -> None:
    parser = CheckpointParser("circuit", __doc__, episodes=256, figure=True)
    parser.add_number("--keep", 0.9, 0.01, 0.999, "share of the logit difference that the circuit must keep")
    parser.add_number("--ig-steps", 5, 0, 1000, "steps of integration for the edges' scores")
    parser.add_counterfactual(name for name in COUNTERFACTUALS if name != "change-rank")
    parser.add_label_ranks()
    args = parser.parse_args(argv)

    from mechicl.analysis.circuits import study_circuit
    from mechicl.progress import say
    from mechicl.views.circuit import plot_circuit, show_circuit
    from mechicl.views.text import print_text
    from probes import NoGap, save_figure

    with opened(args) as model:
        say("Scoring the edges, then patching them ...")
        try:
            search = args.label_ranks, args.keep, args.ig_steps
            study = study_circuit(model, args.counterfactual, args.episodes, args.seed, *search)
        except NoGap as error:
            raise MechiclError(
                f"{args.checkpoint} does not tell these episodes from their counterfactuals, so it has no circuit: "
                "use more --episodes, or a checkpoint that shows ICL."
            ) from error
        save_figure(plot_circuit(study), args.out)
    if args.json:
        print_json(provenance(args, "label_ranks", "keep", "ig_steps") | {"figure": str(args.out)} | study.to_dict())
        return
    size = len(study.edges)
    print_text(
        f"{args.checkpoint}: {size:,} of {study.total_edges:,} edges ({size / study.total_edges:.1%}), found on "
        f"{args.episodes:,} episodes of held-out classes (seed {args.seed}). In the counterfactual, "
        f"{COUNTERFACTUALS[args.counterfactual]}."
    )
    show_circuit(study)
    if study.faithfulness.select(circuit="circuit").values < args.keep:
        print(f"On fresh episodes it falls short of {args.keep}: search again with more --episodes.")
    if args.counterfactual == "swap-labels":
        print_text(
            "Swapping labels leaves every image in place, so the steps that decide where to look are the same in both "
            "runs and need no edges. --counterfactual swap-images finds those."
        )
    print(f"Saved the diagram as {args.out}")
