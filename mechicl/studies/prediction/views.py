"""What ``mechicl.predict`` prints and draws."""

from pathlib import Path

from mechicl.studies.attribution.views import plot_pixels
from mechicl.studies.prediction.study import OwnEpisode
from mechicl.text import print_table, print_text
from probes import Result, save_figure

# The probes whose largest cell is worth a line of text, and what the cell means.
_HIGHLIGHTS = {
    "attention-previous-token": "best previous-token score",
    "attention-induction": "best induction score",
    "patch-components": "most logit difference when patched",
    "logit-attribution": "largest direct contribution",
}


def ranked(episode: OwnEpisode) -> list[tuple[str | int, float]]:
    return sorted(episode.probabilities.items(), key=lambda item: -item[1])


def show_answer(checkpoint: str, episode: OwnEpisode) -> None:
    print(f"Of the context's labels, {checkpoint} picks {episode.prediction}.")
    rows = [[str(name), str(episode.ids[name]), f"{p:.3g}"] for name, p in ranked(episode)]
    print_table(["label", "output", "probability"], rows)
    if episode.top not in episode.ids.values():
        hint = " That is usual with very rare or very common labels; names in their place get middling ones."
        said = f"Its top answer of all is output {episode.top}, which is not in the context."
        print_text(said + hint if isinstance(episode.prediction, int) else said)


def show_probes(episode: OwnEpisode, results: dict[str, Result]) -> None:
    names = {output: name for name, output in episode.ids.items()}
    right, wrong = (names[output] for output in episode.answers[0].tolist())
    difference = results["patch-components"].baselines
    print_text(
        f"The probes explain the logit of {right} less that of {wrong}, which is {difference['clean']:z.2f}. "
        f"Patching starts from the episode with those two swapped, where it is {difference['corrupt']:z.2f}."
    )
    rows = []
    for name in filter(results.__contains__, _HIGHLIGHTS):
        best = results[name].to_frame().nlargest(1, "value").iloc[0]
        place = ", ".join(f"{axis} {best[axis]}".removesuffix(".0") for axis in results[name].axes)
        rows.append([_HIGHLIGHTS[name], place, f"{best['value']:z.2f}"])
    print_table(["finding", "where", "value"], rows, left=2)


def save_probes(episode: OwnEpisode, results: dict[str, Result], folder: Path) -> None:
    for name, result in results.items():
        figure = plot_pixels(result, episode.images, episode.labels) if name == "pixels" else result.plot()
        save_figure(figure, folder / f"{name}.png")
