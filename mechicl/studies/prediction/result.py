"""The answer to a user's episode, and what the probes found on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mechicl.studies.attribution.result import Attribution
from mechicl.studies.prediction.study import OwnEpisode
from mechicl.studies.shape import Study
from mechicl.studies.table import Table
from mechicl.text import printable
from probes import Result

# The probes whose largest cell is worth a line of text, and what the cell means.
_HIGHLIGHTS = {
    "attention-previous-token": "best previous-token score",
    "attention-induction": "best induction score",
    "patch-components": "most logit difference when patched",
    "logit-attribution": "largest direct contribution",
}


@dataclass(frozen=True)
class Prediction(Study):
    """``probes`` is empty unless they were asked for."""

    episode: OwnEpisode
    probes: dict[str, Result]

    def measurements(self) -> dict[str, Any]:
        return {
            "prediction": self.episode.prediction,
            "top": self.episode.top,
            "labels": self._labels(),
            "answers": self.episode.answers[0].tolist(),
            "probes": self.probes,
        }

    def tables(self) -> dict[str, Table]:
        labels = Table("Its probabilities, among all its outputs.", pd.DataFrame(self._labels()), spec=".3g")
        return {"labels": labels, "probes": self._highlights()} if self.probes else {"labels": labels}

    def summary(self) -> list[str]:
        if self.episode.top in self.episode.ids.values():
            return []
        said = f"Its top answer of all is output {self.episode.top}, which is not in the context."
        if isinstance(self.episode.prediction, int):
            said += " That is usual with very rare or very common labels; names in their place get middling ones."
        return [said]

    def figure(self) -> Figure:
        labels = self._labels()
        figure = Figure(figsize=(5, 1 + 0.4 * len(labels)), layout="constrained")
        ax = figure.subplots()
        ax.barh(range(len(labels)), [each["probability"] for each in labels])
        ax.set_yticks(range(len(labels)), [printable(str(each["label"])) for each in labels], parse_math=False)
        ax.set(xlabel="probability", xlim=(0, 1), ylim=(len(labels), -1))
        return figure

    def probe_figures(self) -> dict[str, Callable[[], Figure]]:
        """The function that draws each probe's result."""
        figures: dict[str, Callable[[], Figure]] = {name: result.plot for name, result in self.probes.items()}
        if "pixels" in figures:
            figures["pixels"] = Attribution(self.probes["pixels"], self.episode.images, self.episode.labels).figure
        return figures

    def _labels(self) -> list[dict[str, Any]]:
        ranked = sorted(self.episode.probabilities.items(), key=lambda item: -item[1])
        return [{"label": name, "output": self.episode.ids[name], "probability": share} for name, share in ranked]

    def _highlights(self) -> Table:
        names = {output: name for name, output in self.episode.ids.items()}
        right, wrong = (names[output] for output in self.episode.answers[0].tolist())
        difference = self.probes["patch-components"].baselines
        caption = (
            f"The probes explain the logit of {right} less that of {wrong}, which is {difference['clean']:z.2f}. "
            f"Patching starts from the episode with those two swapped, where it is {difference['corrupt']:z.2f}."
        )
        cells = {}
        for name in filter(self.probes.__contains__, _HIGHLIGHTS):
            [best] = self.probes[name].to_frame().nlargest(1, "value").to_dict("records")
            place = ", ".join(f"{axis} {best[axis]}" for axis in self.probes[name].axes)
            cells[_HIGHLIGHTS[name], place] = best["value"]
        return Table.of(caption, ["finding", "where"], cells, across=None)
