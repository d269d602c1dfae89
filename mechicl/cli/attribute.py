"""Split the logit difference among heads, MLPs, neurons, positions, layers, tokens or pixels."""

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json

_SPLITS = {
    "head": "the direct contribution of each head and MLP",
    "neuron": "the direct contribution of each head and neuron",
    "position": "the direct contribution of each head, by the position that it reads",
    "lens": "the logit lens after each layer",
    "token": "integrated gradients over the tokens, from zero embeddings",
    "pixel": "integrated gradients over the pixels, from blank paper",
}
_PIXEL_EPISODES = 4


def main(argv: list[str]) -> None:
    parser = CheckpointParser("attribute", __doc__, episodes=256, figure=True)
    parser.add_argument("--by", choices=_SPLITS, default="head", help="what to split among (default: head)")
    parser.add_argument("--data", help=f"the checkpoint's data, for --by pixel, which shows {_PIXEL_EPISODES} episodes")
    parser.add_number("--ig-steps", 64, 2, 10_000, "steps of integration, for --by token and pixel")
    parser.add_label_ranks()
    args = parser.parse_args(argv)
    if args.by == "pixel":
        args.episodes = min(args.episodes, _PIXEL_EPISODES)
    elif args.by != "token":
        parser.note_ignored(args, "ig_steps", f"with --by {args.by}")

    from mechicl.model.sampling import sample_episodes
    from mechicl.studies.attribution.study import attribute
    from mechicl.studies.attribution.views import plot_pixels, show_attribution
    from mechicl.text import print_text
    from probes import save_figure

    with opened(args) as model:
        batch = sample_episodes(model, "icl", args.episodes, seed=args.seed, label_ranks=args.label_ranks)
        result = attribute(model, batch, args.by, args.ig_steps)
        figure = plot_pixels(result, model.pixels(batch.tokens), batch.labels) if args.by == "pixel" else result.plot()
        save_figure(figure, args.out)
    if args.json:
        flags = provenance(args, "by", "label_ranks", "ig_steps")
        print_json(flags | {"figure": str(args.out), "result": result.to_dict()})
        return
    print_text(
        f"{args.checkpoint}: {_SPLITS[args.by]}, for the logit difference (right label less wrong) on "
        f"{args.episodes:,} episodes of held-out classes, seed {args.seed}."
    )
    show_attribution(result)
    print(f"Saved the figure as {args.out}")
