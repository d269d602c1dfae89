"""Find a small circuit that keeps the in-context answer, and test it on fresh episodes."""

import argparse
from typing import TYPE_CHECKING

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run
from mechicl.episodes.kinds import COUNTERFACTUALS
from mechicl.errors import MechiclError

if TYPE_CHECKING:
    from mechicl.analysis.circuits import CircuitStudy

_MOST_ROWS = 30


def main(argv: list[str]) -> None:
    parser = Parser("circuit", __doc__)
    parser.add_analysis_flags(episodes=256)
    parser.add_number("--keep", 0.9, 0.01, 0.999, "share of the logit difference that the circuit must keep")
    parser.add_number("--ig-steps", 5, 0, 1000, "steps of integration for the edges' scores")
    analysis.add_counterfactual(parser, [name for name in COUNTERFACTUALS if name != "change-rank"])
    analysis.add_label_ranks(parser)
    analysis.add_figure(parser, "circuit")
    args = parser.parse_args(argv)

    from mechicl.analysis.circuits import study_circuit
    from mechicl.figures.circuit import plot_circuit
    from mechicl.progress import say
    from probes.moments import NoGap
    from probes.plots import save_figure

    model = analysis.open_model(args)
    args.label_ranks = analysis.label_ranks(args, model)
    say("Scoring the edges, then patching them ...")
    try:
        study = study_circuit(
            model, args.counterfactual, args.episodes, args.seed, args.label_ranks, args.keep, args.ig_steps
        )
    except NoGap as error:
        raise MechiclError(
            f"{args.checkpoint} does not tell these episodes from their counterfactuals, so it has no circuit: "
            "use more --episodes, or a checkpoint that shows ICL."
        ) from error
    save_figure(plot_circuit(study), args.out)
    if args.json:
        print_json(
            analysis.provenance(args, "label_ranks", "keep", "ig_steps") | {"figure": str(args.out)} | study.to_dict()
        )
    else:
        _show(args, study)


def _show(args: argparse.Namespace, study: "CircuitStudy") -> None:
    size, baselines = len(study.edges), study.faithfulness.baselines
    analysis.print_text(
        f"{args.checkpoint}: {size:,} of {study.total_edges:,} edges ({size / study.total_edges:.1%}), found on "
        f"{args.episodes:,} episodes of held-out classes (seed {args.seed}). In the counterfactual, "
        f"{COUNTERFACTUALS[args.counterfactual]}."
    )
    strongest = set(sorted(study.edges, key=lambda edge: -abs(study.edges[edge]))[:_MOST_ROWS])
    if size > _MOST_ROWS:
        print(f"\nThe {_MOST_ROWS} strongest edges, in the model's order; --json has them all.")
    rows = [[*edge, f"{score:z.2f}"] for edge, score in study.edges.items() if edge in strongest]
    analysis.print_table(["from", "to", "at", "score"], rows, left=3)
    for role in dict.fromkeys(map(study.role, study.nodes)):
        analysis.print_text(f"{role}: {' '.join(node for node in study.nodes if study.role(node) == role)}")
    print()
    analysis.print_text(
        f"On {args.episodes:,} fresh episodes (seed {args.seed + 1}), all other edges carry counterfactual values. "
        f"0 is the counterfactual's logit difference, {baselines['corrupt']:z.2f}, and 1 the clean one, "
        f"{baselines['clean']:z.2f}."
    )
    names = {"circuit": "the circuit", "random": "a random circuit of its size", "removed": "all but the circuit"}
    rows = [[name, analysis.interval(study.faithfulness.select(circuit=key), "z.3f")] for key, name in names.items()]
    analysis.print_table(["edges kept", "faithfulness [95% interval]"], rows)
    if study.faithfulness.select(circuit="circuit").values < args.keep:
        print(f"On fresh episodes it falls short of {args.keep}: search again with more --episodes.")
    if args.counterfactual == "swap-labels":
        analysis.print_text(
            "Swapping labels leaves every image in place, so the steps that decide where to look are the same in both "
            "runs and need no edges. --counterfactual swap-images finds those."
        )
    print(f"Saved the diagram as {args.out}")


if __name__ == "__main__":
    run(main)
