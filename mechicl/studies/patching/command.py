"""Find what carries the answer, by patching activations between an episode and its counterfactual."""

import argparse

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.command import importing
from mechicl.cli.runner import present
from mechicl.errors import MechiclError
from mechicl.studies.language import command as language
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
    parser.epilog = language.HINT
    add = parser.add_argument
    add("--layer", type=int, help="the layer to look at closely, counting from 0 (default: all)")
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
    if language.is_chosen(argv):
        return language.patch(argv)
    args = _parser().parse_args(argv)

    with importing():
        from mechicl.model.sampling import sample_pairs
        from mechicl.studies.conflict.outcomes import score_conflicts
        from mechicl.studies.patching.result import PatchStudy
        from mechicl.studies.patching.study import patch_all_layers, patch_site
        from mechicl.task.layout import band_name

    with opened(args) as model:
        if args.layer is not None and not 0 <= args.layer < model.cfg.n_layers:
            last = model.cfg.n_layers - 1
            raise MechiclError(f"--layer {args.layer} is out of range: {args.checkpoint} has layers 0 to {last}.")
        to_ranks = args.to_ranks and tuple(args.to_ranks)
        pairs = sample_pairs(
            model, args.counterfactual, args.episodes, seed=args.seed, label_ranks=args.label_ranks, to_ranks=to_ranks
        )
        options = {"by_position": args.by_position, "direction": args.direction, "metric": args.metric}
        result = patch_site(model, pairs, args.site, normalize=not args.raw, layers=args.layer, **options)
        raw = "unpatched" in result.baselines
        alone = args.layer is not None and model.cfg.n_layers > 1 and args.site != "ln_final_scale"
        study = PatchStudy(
            result=result,
            all_layers=patch_all_layers(model, pairs, args.site, normalize=not raw, **options) if alone else None,
            counterfactual=args.counterfactual,
            site=args.site,
            direction=args.direction,
            metric=args.metric,
            layer=args.layer,
            raw=raw,
            copy_clamp=any(clamp.kind == "copy" for clamp in model.config.clamps),
            outcomes=score_conflicts(model, pairs) if args.counterfactual == "conflict" else None,
        )
    kind = "training" if args.counterfactual in OF_TRAINING_CLASSES else "held-out"
    heading = (
        f"{args.checkpoint}: {args.episodes:,} episodes of {kind} classes, labels "
        f"{'' if args.untrained_labels else 'of rank '}{band_name(args.label_ranks)}, seed {args.seed}. In "
        f"the counterfactual, {COUNTERFACTUALS[args.counterfactual]}. "
        f"The {_METRICS[args.metric]} goes from {result.baselines['clean']:z.2f} to {result.baselines['corrupt']:z.2f}."
    )
    present(study, args, heading)
