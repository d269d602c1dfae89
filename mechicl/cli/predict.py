"""Answer an episode of your own pictures, and run the probes on it."""

from pathlib import Path

from mechicl.cli.checkpoint import CheckpointParser, opened
from mechicl.cli.command import print_json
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
    from mechicl.studies.prediction.study import read_episode
    from mechicl.studies.prediction.views import ranked, save_probes, show_answer, show_probes

    with opened(args, probing=args.probes) as model:
        episode = read_episode(model, args.episode)
        results = probe_episode(model, episode) if args.probes else {}
        save_probes(episode, results, args.out.expanduser())
    if args.json:
        labels = [{"label": name, "output": episode.ids[name], "probability": p} for name, p in ranked(episode)]
        answer = {"prediction": episode.prediction, "top": episode.top, "labels": labels}
        probed = {"answers": episode.answers[0].tolist(), "probes": {name: r.to_dict() for name, r in results.items()}}
        print_json({"checkpoint": args.checkpoint, "step": args.step, "episode": str(args.episode)} | answer | probed)
        return
    show_answer(args.checkpoint, episode)
    if results:
        show_probes(episode, results)
        print(f"Saved {len(results)} figures in {args.out}")
    elif model.config.architecture == "transformer":
        print("Add --probes to see how it came to that.")
