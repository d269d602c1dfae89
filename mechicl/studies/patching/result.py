"""What patching found, as a table and a heatmap."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from mechicl.studies.conflict.outcomes import ConflictOutcomes
from mechicl.studies.patching.layers import among_layers, layers_table, where_work_is_done, with_layer
from mechicl.studies.shape import Study
from mechicl.studies.shared.positions import named_positions
from mechicl.studies.table import Table
from probes import Result

_MOST_ROWS = 18
# The least effect that fills a bar, so that a layer which does next to nothing looks so.
_FULL_BAR = 0.1
_PARTS = ("components", "attn_out", "mlp_out", "z", "q", "k", "v", "pattern", "neuron")


@dataclass(frozen=True)
class PatchStudy(Study):
    """``raw`` values are the metric's own, and others are shares of its gap. A conflict has its ``outcomes``.

    Where ``result`` has one ``layer`` of several, ``all_layers`` has them all, on the first of the episodes.
    """

    result: Result
    all_layers: Result | None
    counterfactual: str
    site: str
    direction: str
    metric: str
    layer: int | None
    raw: bool
    copy_clamp: bool
    outcomes: ConflictOutcomes | None

    def tables(self) -> dict[str, Table]:
        frame = named_positions(self.result)
        unpatched = float(self.result.baselines.get("unpatched", 0))
        effects = (frame["value"] - unpatched).abs()
        denoises = self.direction == "denoise"
        source, base = ("clean", "counterfactual") if denoises else ("counterfactual", "clean")
        caption = f"Each row puts one {source} activation into the {base} run, and has a 95% interval. "
        if self.raw:
            caption += f"A value of {unpatched:z.2f} means that nothing changes."
        else:
            caption += f"0 means that nothing changes, and 1 that it alone gives the {source} result."
        if len(frame) > _MOST_ROWS:
            caption += f" These are the {_MOST_ROWS} largest effects of {len(frame):,}; --json has all."
            frame = frame.loc[effects.nlargest(_MOST_ROWS).index]
        heading = self.metric if self.raw else "recovered" if denoises else "lost"
        full_bar = None if self.raw else max(float(effects.max()), _FULL_BAR)
        tables = {"patching": Table(caption, frame, heading=heading, spec="z.3f", full_bar=full_bar)}
        if self.all_layers is not None:
            tables["layers"] = layers_table(self._every_layer, self.layer)
        return tables

    def summary(self) -> list[str]:
        said = []
        if self.outcomes:
            said.append(f"The answer in a conflict is {self.outcomes}. The right label here is memory's.")
        if self.layer is not None and not self.raw and self.result.values.abs().max() < _FULL_BAR / 4:
            said.append(f"Nothing in layer {self.layer} carries much alone.")
        # The stream holds all earlier layers' work, and a scale or a raw value has no share to add up.
        if not self.raw and self.site in _PARTS:
            said += where_work_is_done(self._every_layer, self.layer)
        if self.counterfactual == "change-rank" and self.site != "pattern":
            said.append(
                "The metric reads the clean labels, which the counterfactual lacks, so whatever carries a label counts "
                "in full. To see what the rank alone does to attention, use --site pattern --direction noise."
            )
        if self.counterfactual == "swap-labels" and self.copy_clamp:
            said.append("The copy clamp takes the labels past the network, so nothing carries them: try swap-images.")
        return said

    def figure(self) -> Figure:
        if self.all_layers is None or self.layer is None:
            return self.result.plot()
        return among_layers(self.result, self._every_layer, self.layer)

    @property
    def _every_layer(self) -> Result:
        return self.result if self.all_layers is None else with_layer(self.all_layers, self.result)
