"""Find what carries the answer, by patching activations between an episode and its counterfactual."""

import argparse
from dataclasses import asdict

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json
from mechicl.errors import MechiclError
from mechicl.task.kinds import COUNTERFACTUALS, OF_TRAINING_CLASSES

_SITES = "components resid_pre resid_mid resid_post attn_out mlp_out z q k v pattern neuron"
_SCALES = "ln1_scale ln2_scale ln_final_scale"
_METRICS = {
    "logit_diff": "logit difference (right label less wrong)",
    "margin": "margin over the strongest rival label",
    "log_prob": "log-probability of the right label",
    "kl": "KL divergence from the clean run",
}


def _parser() -> CheckpointParser:
    parser = CheckpointParser("patch", __doc__, episodes=128, figure=True)
    add = parser.add_argument
    add("--layer", type=int, help="the layer to patch, counting from 0 (default: all)")
    add(
        "--site",
        choices=f"{_SITES} {_SCALES}".split(),
        default="components",
        help="default: each head's output and the MLP",
    )
    help = "patch one position at a time (default: only for sites without heads or neurons)"
    add("--by-position", action=argparse.BooleanOptionalAction, help=help)
    help = "put clean activations into the counterfactual run, or the reverse (default: denoise)"
    add("--direction", choices=("denoise", "noise"), default="denoise", help=help)
    add("--metric", choices=_METRICS, default="logit_diff", help="default: logit_diff")
    add("--raw", action="store_true", help="give the metric itself, not the share of its gap")
    parser.add_counterfactual()
    parser.add_label_ranks()
    add("--to-ranks", type=int, nargs=2, metavar=("FIRST", "LAST"), help="for change-rank (default: the 100 rarest)")
    return parser


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)

    from mechicl.model.sampling import sample_pairs
    from mechicl.studies.conflict.outcomes import score_conflicts
    from mechicl.studies.patching.study import patch_site
    from mechicl.studies.patching.tables import show_patching
    from mechicl.task.layout import band_name
    from mechicl.text import print_text

    with opened(args) as model:
        if args.layer is not None and not 0 <= args.layer < model.cfg.n_layers:
            last = model.cfg.n_layers - 1
            raise MechiclError(f"--layer {args.layer} is out of range: {args.checkpoint} has layers 0 to {last}.")
        ranks = {"label_ranks": args.label_ranks, "to_ranks": args.to_ranks and tuple(args.to_ranks)}
        pairs = sample_pairs(model, args.counterfactual, args.episodes, seed=args.seed, **ranks)
        options = {name: getattr(args, name) for name in ("by_position", "direction", "metric")}
        result = patch_site(model, pairs, args.site, not args.raw, layers=args.layer, **options)
        result.plot(args.out)
        outcomes = score_conflicts(model, pairs) if args.counterfactual == "conflict" else None
    if args.json:
        flags = provenance(args, "site", "counterfactual", "direction", "metric") | ranks
        flags |= {"outcomes": asdict(outcomes)} if outcomes else {}
        print_json(
            flags | {"raw": "unpatched" in result.baselines, "figure": str(args.out), "result": result.to_dict()}
        )
        return
    kind = "training" if args.counterfactual in OF_TRAINING_CLASSES else "held-out"
    print_text(
        f"{args.checkpoint}: {args.episodes:,} episodes of {kind} classes, labels "
        f"{'' if args.untrained_labels else 'of rank '}{band_name(args.label_ranks)}, seed {args.seed}. In "
        f"the counterfactual, {COUNTERFACTUALS[args.counterfactual]}. "
        f"The {_METRICS[args.metric]} goes from {result.baselines['clean']:z.2f} to {result.baselines['corrupt']:z.2f}."
    )
    if outcomes:
        print_text(f"The answer in a conflict is {outcomes}. The right label here is memory's.")
    show_patching(result, args.metric, args.direction == "denoise", args.layer)
    if args.counterfactual == "change-rank" and args.site != "pattern":
        print_text(
            "The metric reads the clean labels, which the counterfactual lacks, so whatever carries a label counts in "
            "full. To see what the rank alone does to attention, use --site pattern --direction noise."
        )
    if args.counterfactual == "swap-labels" and any(clamp.kind == "copy" for clamp in model.config.clamps):
        print_text("The copy clamp takes the labels past the network, so nothing carries them: try swap-images.")
    print(f"Saved the heatmap as {args.out}")
