"""A forecast beside the measurements, as a table and a figure."""

from dataclasses import dataclass

import numpy as np
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl.studies.shape import Study
from mechicl.studies.shared.colours import FULL_OUTPUT
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table


@dataclass(frozen=True)
class ForecastCheck(Study):
    """What `check_forecast` returns.

    Its correlations have intervals that resample the labels. They are None where the measurements or the forecasts are
    all alike.

    Attributes:
        episodes: Episodes that each label was measured on.
        ranks: The labels' ranks.
        forecast: Each one's forecast accuracy.
        measured: Each one's measured accuracy.
        baseline: A quartic in log rank. It is fitted to these very measurements, which flatters it.
        forecast_spearman: The rank correlation of the forecast with the measurements.
        baseline_spearman: That of the baseline.
        advantage: The forecast's correlation less the baseline's.
        forecast_error: The forecast's mean absolute error.
        baseline_error: That of the baseline.

    Examples:
        >>> mechicl.check_forecast(mechicl.load("runs/tiny"), labels=8, episodes=16).ranks[:2]
        [1, 2]
    """

    episodes: int
    ranks: list[int]
    forecast: list[float]
    measured: list[float]
    baseline: list[float]
    forecast_spearman: Estimate | None
    baseline_spearman: Estimate | None
    advantage: Estimate | None
    forecast_error: float
    baseline_error: float

    def tables(self) -> dict[str, Table]:
        cells = {
            (rank, measure): getattr(self, measure)[index]
            for index, rank in enumerate(self.ranks)
            for measure in ("forecast", "measured", "baseline")
        }
        caption = "The full-output accuracy of single labels, each beside another of middle rank."
        return {"labels": Table.of(caption, ["rank", "measure"], cells, specs={"rank": ","})}

    def summary(self) -> list[str]:
        said = (
            f"{len(self.ranks)} labels, spread evenly in log rank, were each measured on {self.episodes:,} episodes. "
            f"The forecast is off by {self.forecast_error:.2f} on average. The baseline, a curve fitted to rank, is "
            f"off by {self.baseline_error:.2f}."
        )
        if self.forecast_spearman is None or self.baseline_spearman is None:
            return [f"{said} The labels are too alike for a rank correlation."]
        return [f"{said} Their rank correlations are {self.forecast_spearman} and {self.baseline_spearman}."]

    def figure(self) -> Figure:
        figure = Figure(figsize=(10, 3.9), layout="constrained")
        by_rank, against = figure.subplots(1, 2, width_ratios=(1.6, 1))
        self.draw(by_rank)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        against.plot([0, 1], [0, 1], color="0.75", linewidth=1)
        against.plot(self.forecast, self.measured, "ko", markersize=4)
        title = f"Rank correlation {self.forecast_spearman}" if self.forecast_spearman else "No labels differ"
        against.set(xlabel="forecast", ylabel="measured", title=title, xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
        seaborn.despine(figure)
        return figure

    def draw(self, ax: Axes) -> None:
        """The labels by rank, into a figure of your own."""
        ax.vlines(self.ranks, self.forecast, self.measured, color="0.75", linewidth=1)
        ax.plot(self.ranks, self.measured, "o", color=FULL_OUTPUT, markersize=4, label="measured")
        ax.plot(self.ranks, self.forecast, "kx", markersize=5, label="forecast")
        ax.plot(self.ranks, np.clip(self.baseline, 0, 1), color="0.5", label="curve fitted to rank")
        ax.set(xscale="log", xlabel="label rank", ylabel="full-output ICL of one label", ylim=(-0.05, 1.05))
        ax.xaxis.set_major_formatter("{x:,.0f}")
        seaborn.despine(ax=ax)
