"""Split the logit difference among heads, MLPs, neurons, positions, layers, tokens or pixels."""

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.runner import present
from mechicl.studies.language import command as language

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
    if language.is_chosen(argv):
        return language.attribute(argv)
    parser = CheckpointParser("attribute", __doc__, episodes=256, figure=True)
    parser.epilog = language.HINT
    parser.add_argument("--by", choices=_SPLITS, default="head", help="what to split among (default: head)")
    parser.add_argument("--data", help=f"the checkpoint's data, for --by pixel, which shows {_PIXEL_EPISODES} episodes")
    parser.add_number("--ig-steps", 64, 2, 10_000, "steps of integration to begin with, for --by token and pixel")
    parser.add_label_ranks()
    args = parser.parse_args(argv)
    if args.by == "pixel":
        args.episodes = min(args.episodes, _PIXEL_EPISODES)
    elif args.by != "token":
        parser.note_ignored(args, "ig_steps", f"with --by {args.by}")

    from mechicl.model.sampling import sample_episodes
    from mechicl.studies.attribution.study import attribute

    with opened(args) as model:
        batch = sample_episodes(model, "icl", args.episodes, seed=args.seed, label_ranks=args.label_ranks)
        attribution = attribute(model, batch, args.by, args.ig_steps)
    heading = (
        f"{args.checkpoint}: {_SPLITS[args.by]}, for the logit difference (right label less wrong) on "
        f"{args.episodes:,} episodes of held-out classes, seed {args.seed}."
    )
    present(attribution, args, heading)
