"""What ``explain --episode`` does."""

import argparse
from typing import TYPE_CHECKING

from mechicl.cli.checkpoint import opened, with_pictures
from mechicl.cli.runner import present
from mechicl.errors import MechiclError

if TYPE_CHECKING:
    from mechicl.model.hooked import HookedModel
    from mechicl.task.episodes import Episodes

EPISODE_HELP = (
    "instead, explain one answer: a number from 0, among --episodes ICL episodes; wrong, for the first of them that "
    "the model gets wrong; or an episode's .toml file, as for predict"
)


def explain_one(args: argparse.Namespace) -> None:
    which = args.episode
    is_file = which.lower().endswith(".toml")
    is_number = which.isdecimal() and len(which) < 10 and int(which) < args.episodes
    if not (is_file or is_number or which == "wrong"):
        raise MechiclError(
            f"--episode {which} will not do: give a number from 0 to {args.episodes - 1}, wrong, or a .toml file."
        )
    if is_file:
        if args.label_ranks or args.untrained_labels:
            raise MechiclError(f"{which} has its own labels: leave out --label-ranks and --untrained-labels.")
        del args.label_ranks

    from mechicl.model.sampling import sample_episodes
    from mechicl.studies.episode.study import explain_episode
    from mechicl.studies.prediction.study import read_episode
    from mechicl.task.layout import band_name

    with opened(args) as model:
        if is_file:
            explanation = explain_episode(model, read_episode(model, which))
            heading = f"{args.checkpoint}: the episode of {which}."
        else:
            model, lacking = with_pictures(model, args)
            episodes = sample_episodes(model, "icl", args.episodes, seed=args.seed, label_ranks=args.label_ranks)
            args.episode = int(which) if is_number else _first_wrong(model, episodes)
            explanation = explain_episode(model, episodes[args.episode])
            heading = (
                f"{args.checkpoint}: episode {args.episode} of {args.episodes:,} of held-out classes, labels "
                f"{'' if args.untrained_labels else 'of rank '}{band_name(args.label_ranks)}, seed {args.seed}."
            )
            if lacking:
                data = "omniglot" if model.config.data == "omniglot" else "FOLDER_OF_ITS_IMAGES"
                heading += (
                    f" The figure has stand-ins for the pictures. {lacking} For the real ones, add --data {data}."
                )
    present(explanation, args, heading)


def _first_wrong(model: "HookedModel", episodes: "Episodes") -> int:
    from mechicl.studies.shared.scoring import score_episodes

    wrong = (score_episodes(model, episodes).full == 0).nonzero()
    if not len(wrong):
        raise MechiclError(
            f"{model.cfg.model_name} gets all {len(episodes):,} episodes right: try more --episodes, or other "
            "--label-ranks."
        )
    return int(wrong[0])
