"""Split the logit difference among heads, MLPs, neurons, positions, layers, tokens or pixels."""

import argparse
from typing import TYPE_CHECKING

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run
from mechicl.errors import MechiclError

if TYPE_CHECKING:
    from mechicl.model.hooked import HookedModel
    from probes import Result

_SPLITS = {
    "head": "the direct contribution of each head and MLP",
    "neuron": "the direct contribution of each head and neuron",
    "position": "the direct contribution of each head, by the position that it reads",
    "lens": "the logit lens after each layer",
    "token": "integrated gradients over the 17 tokens, from zero embeddings",
    "pixel": "integrated gradients over the pixels, from blank paper",
}
_MOST_ROWS = 17
_PIXEL_EPISODES = 4


def main(argv: list[str]) -> None:
    parser = Parser("attribute", __doc__)
    parser.add_analysis_flags(episodes=256)
    parser.add_argument("--by", choices=_SPLITS, default="head", help="what to split among (default: head)")
    parser.add_argument(
        "--data", help=f"the checkpoint's data, for --by pixel, which shows {_PIXEL_EPISODES} episodes at most"
    )
    parser.add_number("--ig-steps", 64, 2, 10_000, "steps of integration, for --by token and pixel")
    analysis.add_label_ranks(parser)
    analysis.add_figure(parser, "attribute")
    args = parser.parse_args(argv)
    model = analysis.open_model(args)
    args.label_ranks = analysis.label_ranks(args, model)
    result = _attribute(args, model)
    if args.json:
        flags = analysis.provenance(args, "by", "label_ranks", "ig_steps")
        print_json(flags | {"figure": str(args.out), "result": result.to_dict()})
        return
    analysis.print_text(
        f"{args.checkpoint}: {_SPLITS[args.by]}, for the logit difference (right label less wrong) on "
        f"{args.episodes:,} episodes of held-out classes, seed {args.seed}."
    )
    _show(result)
    print(f"Saved the figure as {args.out}")


def _attribute(args: argparse.Namespace, model: "HookedModel") -> "Result":
    import probes
    from mechicl.analysis.pixels import attribute_pixels
    from mechicl.episodes.sampler import sample_episodes
    from mechicl.figures.pixels import plot_pixels
    from probes.plots import save_figure

    if args.by == "pixel":
        args.episodes = min(args.episodes, _PIXEL_EPISODES)
    batch = sample_episodes(model, "icl", args.episodes, seed=args.seed, label_ranks=args.label_ranks)
    if args.by == "pixel":
        if not model.has_pixels:
            raise MechiclError(f"{args.checkpoint} holds embeddings, not pixels: add --data {model.config.data}.")
        images = model.pixels(batch.tokens)
        result = attribute_pixels(model, images, batch.labels, batch.answers, steps=args.ig_steps)
        save_figure(plot_pixels(result, images, batch.labels), args.out)
        return result
    if args.by == "lens":
        result = probes.logit_lens(model, batch.tokens, batch.answers)
    elif args.by == "token":
        result = probes.attribute_tokens(model, batch.tokens, batch.answers, steps=args.ig_steps)
    else:
        result = probes.attribute_logits(model, batch.tokens, batch.answers, args.by)
    result.plot(args.out)
    return result


def _show(result: "Result") -> None:
    if "image" in result.axes:
        sums = result.values.sum(dim=(2, 3)).tolist()
        rows = [[str(episode), *(f"{value:z.2f}" for value in row)] for episode, row in enumerate(sums)]
        analysis.print_table(["episode", *(f"image {index}" for index in range(8)), "query"], rows)
    else:
        frame = result.to_frame()
        is_bias = frame.iloc[:, 0].astype(str).str.contains("bias") & frame["value"].ne(0)
        shown = frame.index.isin(frame["value"].abs().nlargest(_MOST_ROWS).index) | is_bias
        rows = [
            [*map(analysis.describe, result.axes, labels), f"{value:z.3f}", f"[{low:z.3f}, {high:z.3f}]"]
            for *labels, value, low, high in frame[shown].itertuples(index=False)
        ]
        if not shown.all():
            rows.append(["all others", *[""] * (len(result.axes) - 1), f"{frame['value'][~shown].sum():z.3f}", ""])
        analysis.print_table([*result.axes, "logit difference", "95% interval"], rows, left=len(result.axes))
    if "total" in result.baselines:
        parts = result.values.sum() / (result.episodes if "image" in result.axes else 1)
        whole = "logit difference" if "component" in result.axes else "change from the blank input to the real one"
        print(f"The parts sum to {parts:.4f}, and the model's {whole} is {result.baselines['total']:.4f}.")
    for name, value in result.baselines.items():
        if "error" in name:
            print(f"The {name} of an episode is {value:.2g}.")


if __name__ == "__main__":
    run(main)
