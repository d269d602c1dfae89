"""Answer an episode of your own pictures, and run the probes on it."""

from pathlib import Path

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.runner import present
from mechicl.system import check_writable


def main(argv: list[str]) -> None:
    parser = CheckpointParser("predict", __doc__)
    parser.epilog = 'The file is TOML: query = "q.png", and context = [["a.png", "cat"], ...], by default 8 pairs.'
    parser.add_argument("episode", type=Path, help="the episode's file")
    parser.add_argument("--probes", action="store_true", help="also run every probe, and draw each")
    parser.add_argument("--out", type=Path, default="episode-probes", help="the figures' folder (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.probes:
        check_writable(args.out.expanduser(), folder=True)
    else:
        parser.note_ignored(args, "out", "without --probes")

    from mechicl.studies.prediction.episode_probes import probe_episode
    from mechicl.studies.prediction.result import Prediction
    from mechicl.studies.prediction.study import read_episode

    with opened(args, probing=args.probes) as model:
        episode = read_episode(model, args.episode)
        prediction = Prediction(episode, probe_episode(model, episode) if args.probes else {})
    figures = {args.out.expanduser() / f"{name}.png": draw for name, draw in prediction.probe_figures().items()}
    present(prediction, args, f"Of the context's labels, {args.checkpoint} picks {episode.prediction}.", figures)
    if not (args.json or args.probes) and model.config.architecture == "transformer":
        print("Add --probes to see how it came to that.")
