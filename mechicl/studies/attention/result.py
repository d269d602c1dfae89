"""A survey of the heads, as tables and a figure."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from mechicl.studies.shape import Study
from mechicl.studies.shared.heads import ROLE_THRESHOLD, STRENGTH_THRESHOLD, of_head
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table
from mechicl.task.patterns import PATTERNS
from probes import Result

_MOST_ROWS = 8
_LEAST_RANGE = 0.1


@dataclass(frozen=True)
class HeadSurvey(Study):
    """``roles`` come from one set of episodes, and ``scores``, ``strengths`` and ``ablation`` from another."""

    roles: dict[str, list[str]]
    scores: dict[str, Result]
    strengths: Result
    copying: Result
    composition: dict[str, Result]
    ablation: dict[str, Result]

    def tables(self) -> dict[str, Table]:
        tables = {pattern: self._pattern_table(pattern) for pattern in self.roles if pattern != "induction"}
        tables["induction"] = self._induction_table()
        if self.roles["induction"]:
            tables["weights"] = self._weights_table()
        if self.ablation:
            tables["ablation"] = self._ablation_table()
        return tables

    def figure(self) -> Figure:
        maps = {f"{pattern} score": scores.select(measure="score") for pattern, scores in self.scores.items()}
        maps["OV copying score"] = self.copying
        heights = [1.3 + 0.2 * len(self.copying.values)] + ([3.0] if self.ablation else [])
        figure = Figure(figsize=(14, sum(heights)), layout="constrained")
        top, *rest = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        *panels, last = top.subplots(1, len(maps) + 1)
        for ax, (title, result) in zip(panels, maps.items(), strict=True):
            result.draw(ax, limit=1.0)
            ax.set_title(title, size=10)
        top.colorbar(ax.collections[0], ax=panels)
        self.strengths.draw(last, limit=max(self.strengths.values.nan_to_num(0).abs().max().item(), _LEAST_RANGE))
        last.set_title("strength when patched", size=10)
        top.colorbar(last.collections[0], ax=last)
        for bottom in rest:
            for ax, (task, curve) in zip(bottom.subplots(1, 2), self.ablation.items(), strict=True):
                curve.draw(ax)
                ax.set(xlabel="heads ablated", ylim=(-0.02, 1.02))
                ax.set_title(f"{task.upper()} without induction heads (ranked), or random ones", size=10)
        return figure

    def _pattern_table(self, pattern: str) -> Table:
        heads = self.roles[pattern]
        listed = f"; here are the first {_MOST_ROWS}" if len(heads) > _MOST_ROWS else ""
        caption = (
            f"{pattern.capitalize()} attention, {PATTERNS[pattern]}. Heads that scored {ROLE_THRESHOLD} or more in the "
            f"search: {len(heads) or 'none'}{listed}."
        )
        return Table.of(caption, ["head", "measure"], self._score_cells(pattern, heads[:_MOST_ROWS]))

    def _induction_table(self) -> Table:
        strengths = {head: Estimate.of(of_head(self.strengths, head)) for head in self.roles["induction"]}
        heads = sorted(strengths, key=lambda head: -strengths[head].value)
        caption = (
            f"Induction attention, {PATTERNS['induction']}. A head's strength is the share of the logit difference "
            f"that it recovers alone when the labels change places, on {self.strengths.episodes:,} episodes. Induction "
            f"heads, which had a score of {ROLE_THRESHOLD} or more and a strength of {STRENGTH_THRESHOLD} or more in "
            f"the search: {len(heads) or 'none'}."
        )
        cells = self._score_cells("induction", heads) | {(head, "strength"): strengths[head] for head in heads}
        return Table.of(caption, ["head", "measure"], cells, specs={"strength": "z.3f"})

    def _score_cells(self, pattern: str, heads: list[str]) -> dict[tuple[str, str], Estimate]:
        scores = self.scores[pattern]
        return {
            (head, measure): Estimate.of(of_head(scores, head).select(measure=measure))
            for head in heads
            for measure in scores.axes["measure"]
        }

    def _weights_table(self) -> Table:
        cells = {}
        for head in self.roles["induction"][:_MOST_ROWS]:
            writers = self.composition["k"].select(reader=head).to_frame().set_index("writer")["value"]
            writer = writers.idxmax() if len(writers) else ""
            cells[head, writer, "K-composition"] = float(writers.max()) if len(writers) else None
            cells[head, writer, "OV copying"] = of_head(self.copying, head).values.item()
        caption = (
            "From the weights of the best by score: the head that their keys compose with most, and their copying."
        )
        return Table.of(caption, ["head", "writer", "measure"], cells)

    def _ablation_table(self) -> Table:
        cells = {
            (task.upper(), size, group): Estimate.of(curve.select(group=group, size=size))
            for task, curve in self.ablation.items()
            for size in curve.axes["size"]
            for group in ("ranked", "random")
        }
        caption = "Accuracy with the best induction heads mean-ablated together (ranked), and as many random heads."
        return Table.of(caption, ["task", "heads", "group"], cells)
