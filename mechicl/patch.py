"""Find what carries the in-context answer, by patching activations between an episode and its counterfactual."""

import argparse
from functools import partial
from typing import TYPE_CHECKING

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run
from mechicl.episodes.kinds import COUNTERFACTUALS

if TYPE_CHECKING:
    from probes import Result

_SITES = (
    "components",
    "resid_pre",
    "resid_mid",
    "resid_post",
    "attn_out",
    "mlp_out",
    "z",
    "q",
    "k",
    "v",
    "pattern",
    "neuron",
)
_MOST_ROWS = 18
_BAR = 24
# The least effect that fills a bar, so that a layer which does next to nothing looks so.
_FULL_BAR = 0.1


def _parser() -> Parser:
    parser = Parser("patch", __doc__)
    parser.add_analysis_flags(episodes=128)
    parser.add_argument("--layer", type=int, help="the layer to patch, counting from 0 (default: all)")
    parser.add_argument("--site", choices=_SITES, default="components", help="default: each head's output and the MLP")
    parser.add_argument(
        "--by-position",
        action=argparse.BooleanOptionalAction,
        help="patch one position at a time (default: only for sites without heads or neurons)",
    )
    parser.add_argument(
        "--direction",
        choices=("denoise", "noise"),
        default="denoise",
        help="put clean activations into the counterfactual run, or the reverse (default: denoise)",
    )
    parser.add_argument(
        "--metric", choices=("logit_diff", "log_prob", "kl"), default="logit_diff", help="default: logit_diff"
    )
    parser.add_argument("--raw", action="store_true", help="give the metric itself, not the share of its gap")
    analysis.add_counterfactual(parser)
    analysis.add_label_ranks(parser)
    parser.add_argument(
        "--to-ranks", type=int, nargs=2, metavar=("FIRST", "LAST"), help="for change-rank (default: the 100 rarest)"
    )
    analysis.add_figure(parser, "patch")
    return parser


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)

    from mechicl.analysis.components import patch_components
    from mechicl.episodes.counterfactuals import sample_pairs
    from mechicl.progress import say
    from probes import patch_activations
    from probes.moments import NoGap

    model = analysis.open_model(args)
    analysis.check_layer(args, model)
    args.label_ranks = analysis.label_ranks(args, model)
    args.to_ranks = args.to_ranks and tuple(args.to_ranks)
    pairs = sample_pairs(
        model, args.counterfactual, args.episodes, seed=args.seed, label_ranks=args.label_ranks, to_ranks=args.to_ranks
    )
    if args.site == "components":
        patch = partial(patch_components, model, pairs)
    else:
        patch = partial(patch_activations, model, *pairs.arguments, args.site)
    patch = partial(
        patch, by_position=args.by_position, layers=args.layer, direction=args.direction, metric=args.metric
    )
    try:
        result = patch(normalize=not args.raw)
    except NoGap:
        say(f"{args.checkpoint} does not tell these episodes from their counterfactuals, so the values below are raw.")
        args.raw, result = True, patch(normalize=False)
    result.plot(args.out)
    if args.json:
        flags = analysis.provenance(
            args, "site", "counterfactual", "direction", "metric", "raw", "label_ranks", "to_ranks"
        )
        print_json(flags | {"figure": str(args.out), "result": result.to_dict()})
    else:
        _show(args, result)


def _show(args: argparse.Namespace, result: "Result") -> None:
    clean, corrupt = (float(result.baselines[name]) for name in ("clean", "corrupt"))
    metric = {
        "logit_diff": "logit difference (right label less wrong)",
        "log_prob": "log-probability of the right label",
    }
    analysis.print_text(
        f"{args.checkpoint}: {args.episodes:,} episodes of held-out classes, labels of rank {args.label_ranks[0]:,} "
        f"to {args.label_ranks[1]:,}, seed {args.seed}. In the counterfactual, {COUNTERFACTUALS[args.counterfactual]}. "
        f"The {metric.get(args.metric, 'KL divergence from the clean run')} goes from {clean:z.2f} to {corrupt:z.2f}."
    )
    frame, denoise = result.to_frame(), args.direction == "denoise"
    effect = frame["value"] - (args.raw and (corrupt if denoise else clean))
    shown = frame if len(frame) <= _MOST_ROWS else frame.loc[effect.abs().nlargest(_MOST_ROWS).index]
    if len(shown) < len(frame):
        print(f"\nThe {len(shown)} largest effects of {len(frame):,}; the figure and --json have them all.")
    rows, largest = [], max(effect.abs().max(), _FULL_BAR)
    for index, row in shown.iterrows():
        bar = ("#" if effect[index] > 0 else "-") * round(_BAR * abs(effect[index]) / largest)
        numbers = [f"{row['value']:z.3f}", f"[{row['low']:z.3f}, {row['high']:z.3f}]", "" if args.raw else bar]
        rows.append([analysis.describe(axis, frame[axis][index]) for axis in result.axes] + numbers)
    value = args.metric if args.raw else "recovered" if denoise else "lost"
    analysis.print_table([*result.axes, value, "95% interval", ""], rows, left=len(result.axes))
    source, base = ("clean", "counterfactual") if denoise else ("counterfactual", "clean")
    reading = f"0 means that nothing changes, and 1 that it alone gives the {source} result."
    if args.raw:
        reading = f"A value of {corrupt if denoise else clean:z.2f} means that nothing changes."
    analysis.print_text(f"Each row puts one {source} activation into the {base} run. {reading}")
    if args.layer is not None and not args.raw and effect.abs().max() < _FULL_BAR / 4:
        print(f"Nothing in layer {args.layer} carries much alone. Leave --layer out to see which layers do.")
    if args.counterfactual == "change-rank" and args.site != "pattern":
        analysis.print_text(
            "The metric reads the clean labels, which the counterfactual lacks, so whatever carries a label counts in "
            "full. To see what the rank alone does to attention, use --site pattern --direction noise."
        )
    print(f"Saved the heatmap as {args.out}")


if __name__ == "__main__":
    run(main)
