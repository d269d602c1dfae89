"""Answer an episode of your own pictures, and run the probes on it."""

from pathlib import Path
from typing import TYPE_CHECKING

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run

if TYPE_CHECKING:
    from mechicl.episodes.own import OwnEpisode
    from probes import Result

# The probes whose largest cell is worth a line of text, and what the cell means.
_HIGHLIGHTS = {
    "attention-previous-token": "best previous-token score",
    "attention-induction": "best induction score",
    "patch-components": "most logit difference when patched",
    "logit-attribution": "largest direct contribution",
}


def main(argv: list[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.epilog = 'The file is TOML: query = "q.png", and context = [["a.png", "cat"], ...] with eight pairs.'
    parser.add_argument("episode", type=Path, help="the episode's file")
    parser.add_checkpoint_flags()
    parser.add_argument("--probes", action="store_true", help="also run every probe, and draw each")
    parser.add_argument("--out", type=Path, default="episode-probes", help="the figures' folder (default: %(default)s)")
    args = parser.parse_args(argv)

    from mechicl.episodes.own import read_episode

    model = analysis.open_model(args, probing=args.probes)
    episode, results = read_episode(model, args.episode), {}
    if args.probes:
        from mechicl.analysis.single import probe_episode
        from mechicl.figures.pixels import plot_pixels
        from probes.plots import save_figure

        results, out = probe_episode(model, episode), args.out.expanduser()
        for name, result in results.items():
            figure = plot_pixels(result, episode.images, episode.labels) if name == "pixels" else result.plot()
            save_figure(figure, out / f"{name}.png")
    if args.json:
        labels = [{"label": name, "output": episode.ids[name], "probability": p} for name, p in _ranked(episode)]
        answer = {"prediction": episode.prediction, "top": episode.top, "labels": labels}
        probed = {"answers": episode.answers[0].tolist(), "probes": {name: r.to_dict() for name, r in results.items()}}
        print_json({"checkpoint": args.checkpoint, "step": args.step, "episode": str(args.episode)} | answer | probed)
        return
    _show_answer(args.checkpoint, episode)
    if results:
        _show_probes(episode, results)
        print(f"Saved {len(results)} figures in {args.out}")
    elif model.config.architecture == "transformer":
        print("Add --probes to see how it came to that.")


def _ranked(episode: "OwnEpisode") -> list[tuple[str | int, float]]:
    return sorted(episode.probabilities.items(), key=lambda item: -item[1])


def _show_answer(checkpoint: str, episode: "OwnEpisode") -> None:
    print(f"Of the context's labels, {checkpoint} picks {episode.prediction}.")
    rows = [[str(name), str(episode.ids[name]), f"{p:.3g}"] for name, p in _ranked(episode)]
    analysis.print_table(["label", "output", "probability"], rows)
    if episode.top not in episode.ids.values():
        hint = " That is usual with very rare or very common labels; names in their place get middling ones."
        numbered = isinstance(episode.prediction, int)
        analysis.print_text(
            f"Its top answer of all is output {episode.top}, which is not in the context.{hint * numbered}"
        )


def _show_probes(episode: "OwnEpisode", results: dict[str, "Result"]) -> None:
    names = {output: name for name, output in episode.ids.items()}
    right, wrong = (names[output] for output in episode.answers[0].tolist())
    difference = results["patch-components"].baselines
    analysis.print_text(
        f"The probes explain the logit of {right} less that of {wrong}, which is {difference['clean']:z.2f}. "
        f"Patching starts from the episode with those two swapped, where it is {difference['corrupt']:z.2f}."
    )
    rows = []
    for name, meaning in _HIGHLIGHTS.items():
        best = results[name].to_frame().nlargest(1, "value").iloc[0]
        place = ", ".join(f"{axis} {best[axis]}".removesuffix(".0") for axis in results[name].axes)
        rows.append([meaning, place, f"{best['value']:z.2f}"])
    analysis.print_table(["finding", "where", "value"], rows, left=2)


if __name__ == "__main__":
    run(main)
