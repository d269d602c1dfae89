"""Find a small circuit that keeps the answer, and test it on fresh episodes."""

import argparse
from functools import partial

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.runner import present
from mechicl.errors import MechiclError
from mechicl.studies.language import command as language
from mechicl.task.kinds import COUNTERFACTUALS, OF_TRAINING_CLASSES


def main(argv: list[str]) -> None:
    if language.is_chosen(argv):
        return language.circuit(argv)
    parser = CheckpointParser("circuit", __doc__, episodes=256, figure=True)
    parser.epilog = language.HINT
    parser.add_number("--keep", 0.9, 0.01, 0.999, "share of the logit difference that the circuit must keep")
    help = "give the most faithful circuit of at most this size, in place of --keep"
    parser.add_argument("--max-edges", type=int, metavar="N", help=help)
    help = "draw a layer's heads of one role as one box (default: on)"
    parser.add_argument("--merge", action=argparse.BooleanOptionalAction, default=True, help=help)
    parser.add_number("--ig-steps", 5, 0, 1000, "steps of integration for the edges' scores")
    help = "what the search matches: the logit difference (metric), the whole output (kl), or both (default: metric)"
    parser.add_argument("--objective", choices=("metric", "kl", "both"), default="metric", help=help)
    help = "search again, with another seed and on each half of the episodes, and mark the edges that all searches find"
    parser.add_argument("--stability", action="store_true", help=help)
    parser.add_counterfactual(name for name in COUNTERFACTUALS if name != "change-rank")
    parser.add_label_ranks()
    args = parser.parse_args(argv)
    if args.max_edges is not None and args.max_edges < 1:
        raise MechiclError(f"--max-edges {args.max_edges} is out of range: give 1 or more.")
    ability = "IWL" if args.counterfactual == "swap-class" else "ICL"
    kind = "training" if args.counterfactual in OF_TRAINING_CLASSES else "held-out"

    from mechicl.model.clamps import LIFT
    from mechicl.progress import say
    from mechicl.studies.circuit.study import study_circuit
    from probes import NoGap, ProbeError

    with opened(args) as model:
        say("Scoring the edges, then patching them ...")
        try:
            study = study_circuit(
                model,
                args.counterfactual,
                args.episodes,
                args.seed,
                label_ranks=args.label_ranks,
                keep=args.keep,
                steps=args.ig_steps,
                max_edges=args.max_edges,
                stability=args.stability,
                objective=args.objective,
            )
        except NoGap as error:
            raise MechiclError(
                f"{args.checkpoint} does not tell these episodes from their counterfactuals, so it has no circuit: "
                f"use more --episodes, or a checkpoint that shows {ability}."
            ) from error
        except ProbeError as error:
            if not model.config.clamp:
                raise
            raise MechiclError(
                f"The clamp {model.config.clamp} reads this counterfactual's change by a path that is no edge: {LIFT}."
            ) from error
    size = len(study.edges)
    heading = (
        f"{args.checkpoint}: {size:,} of {study.total_edges:,} edges ({size / study.total_edges:.1%}), found on "
        f"{args.episodes:,} episodes of {kind} classes (seed {args.seed}). "
        f"In the counterfactual, {COUNTERFACTUALS[args.counterfactual]}."
        + (" The right label here is memory's." if args.counterfactual == "conflict" else "")
    )
    if args.max_edges is None and study.faithfulness.select(circuit="circuit").values < args.keep:
        heading += f" On fresh episodes it falls short of {args.keep}: search again with more --episodes."
    present(study, args, heading, {args.out: partial(study.figure, args.merge)})
