"""The factors over a run, and what moves them, as tables and a figure."""

from dataclasses import dataclass

import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl.studies.failure.names import Factor, Sum
from mechicl.studies.history.exposure import Exposure
from mechicl.studies.history.gradients import Gradients
from mechicl.studies.history.roles import Role
from mechicl.studies.shape import Study
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table, nonempty

_CURVES: dict[str, str] = {"full": "full-output ICL", Sum.COPY: "copied logit", Factor.BEST_RIVAL: "best rival's logit"}
_CURVES |= {name: name for name in (Factor.ATTENTION, Factor.ALIGNMENT, Factor.OUTPUT_NORM)}


@dataclass(frozen=True)
class Snapshot:
    """For each band: both accuracies, and the mean of each factor."""

    step: int
    bands: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Decline:
    """The margin that a band has lost since its ``best`` step, in parts that add up, as a shortfall's do."""

    best: int
    parts: dict[str, Estimate]


@dataclass(frozen=True)
class History(Study):
    """What `trace_training` returns.

    Attributes:
        snapshots: For each step, the accuracies and the mean factors of each band.
        declines: For each band that is past its best, the margin lost since then, by factor.
        gradients: For each band, how gradient descent would move each factor, by the label's role in the training
            episode. It is ``copied`` if it is the answer and is shown, and ``recalled`` if it is not shown.
        exposure: What one more episode of each role has added to a rare label's copied logit. It is None for a run with
            too few labels, or whose episodes cannot be drawn again. It gives no worth unless they beat their control.

    Examples:
        >>> list(mechicl.trace_training("runs/tiny", episodes=8).gradients[0].moves["copy"])
        ['copied', 'recalled', 'distractor', 'absent']
    """

    snapshots: list[Snapshot]
    declines: dict[str, Decline]
    gradients: list[Gradients]
    exposure: Exposure | None

    def tables(self) -> dict[str, Table]:
        tables = nonempty(
            snapshots=self._snapshots_table(), declines=self._declines_table(), gradients=self._gradients_table()
        )
        return (
            tables | {"exposure": _exposure_table(self.exposure)} if self.exposure and self.exposure.worth else tables
        )

    def summary(self) -> list[str]:
        said = []
        if len(self.snapshots) == 1:
            said.append("The checkpoint has no earlier snapshots, so the factors are those of one step.")
        if self.exposure and not self.exposure.worth:
            said.append(
                f"Drawn again, the run's episodes explain {self.exposure.explained:.0%} of the variance of the rare "
                f"labels' copies, and another seed's {self.exposure.control:.0%}. Either they made no difference, or "
                "the run drew others, as one on a GPU does. So no worth is given for them."
            )
        return said

    def figure(self) -> Figure:
        """The factors over the snapshots, if there are several; what moves the copy; and what exposure is worth."""
        curves = _CURVES if len(self.snapshots) > 1 else {}
        figure = Figure(figsize=(13, 6.2) if curves else (9, 3.6), layout="constrained")
        grid = figure.subplots(2, 4) if curves else figure.subplots(1, 2)[:, None]
        steps = [each.step for each in self.snapshots]
        for ax, (key, title) in zip(grid[:, :-1].flat, curves.items(), strict=True):
            for band in self.snapshots[0].bands:
                ax.plot(steps, [each.bands[band][key] for each in self.snapshots], ".-")
            ax.set(title=title, xlabel="step")
        moves, exposure = grid[:, -1]
        self._draw_gradients(moves)
        if self.exposure and self.exposure.by_count:
            exposure.plot(list(self.exposure.by_count), list(self.exposure.by_count.values()), "ko-")
            exposure.set(title="the rarer half of the labels", ylabel="copied logit")
            exposure.set_xlabel(f"times copied in training, after step {self.exposure.onset:,}")
        exposure.set_visible(exposure.has_data())
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        seaborn.despine(figure)
        return figure

    def _draw_gradients(self, ax: Axes) -> None:
        width = 0.8 / len(self.gradients)
        for index, each in enumerate(self.gradients):
            moves = [each.moves[Sum.COPY][role] for role in Role]
            places = [place - 0.4 + (index + 0.5) * width for place in range(len(Role))]
            errors = [move.high - move.value for move in moves]
            ax.bar(places, [move.value for move in moves], width, yerr=errors, label=f"ranks {each.band}")
        ax.axhline(0, color="0.4", linewidth=0.8)
        ax.set_xticks(range(len(Role)), list(Role))
        ax.set(title="what moves the copied logit", xlabel="the label's role in the episode", ylabel="logits")

    def _snapshots_table(self) -> Table:
        cells = {
            (band, measure, each.step): means[measure]
            for each in self.snapshots
            for band, means in each.bands.items()
            for measure in ("two_choice", "full", Sum.COPY, *Factor)
        }
        return Table.of("The accuracies and the mean factors at each step.", ["band", "measure", "step"], cells)

    def _declines_table(self) -> Table:
        cells = {(factor, band): part for band, each in self.declines.items() for factor, part in each.parts.items()}
        since = "; ".join(f"step {each.best:,} for ranks {band}" for band, each in self.declines.items())
        caption = f"The logits of margin lost since the snapshot with the best full-output ICL: {since}."
        return Table.of(caption, ["factor", "band"], cells, spec="z.1f")

    def _gradients_table(self) -> Table:
        cells = {
            (each.band, factor, role): move
            for each in self.gradients
            for factor, by_role in each.moves.items()
            for role, move in by_role.items()
        }
        errors = (f"{each.error:.3f} at ranks {each.band}" for each in self.gradients if each.error is not None)
        caption = (
            "How 1,000 more steps would move each factor through a label's own weights, by its role in the episode. A "
            "label is copied when it is the answer and is shown, and recalled when it is the answer and is not shown. "
            "A distractor is shown and is not the answer. Where it is copied, the answer lacks this much probability: "
            f"{', '.join(errors)}."
        )
        return Table.of(caption, ["band", "factor", "role"], cells)


def _exposure_table(exposure: Exposure) -> Table:
    cells = {(when, role): worth for when, by_role in exposure.worth.items() for role, worth in by_role.items()}
    caption = (
        f"The copied logit that one more episode brings each of the {exposure.labels:,} rarest labels, before and "
        f"after step {exposure.onset:,}, from drawing the run's episodes again. With frequency they explain "
        f"{exposure.explained:.0%} of the variance, and with another seed's episodes {exposure.control:.0%}."
    )
    return Table.of(caption, ["when", "role"], cells)
