"""One answer's explanation, as sentences, tables and a figure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from mechicl.studies.shape import Study
from mechicl.studies.shared.names import Name
from mechicl.studies.shared.pictures import Pictures
from mechicl.studies.table import Table
from mechicl.text import listed, printable

_MOST_HEADS = 8
_MOST_NAMED = 3
# A part below this share of the largest is not worth a mention, nor one that rounds to zero.
_LEAST_SHARE = 0.1
_LEAST_LOGITS = 0.005
_ANSWER_COLOUR = "#b2182b"
_RIVAL_COLOUR = "#2166ac"


class Source(Name):
    """What a part of the lead was read from, if heads wrote it, and otherwise what wrote it."""

    ANSWER = "heads reading the answer's label"
    RIVAL = "heads reading the rival's label"
    OTHER_LABELS = "heads reading other labels"
    IMAGES = "heads reading the context's images"
    QUERY = "heads reading the query"
    MLPS = "MLPs"
    EMBEDDING = "the query's embedding"
    BIASES = "biases"


@dataclass(frozen=True)
class Candidate:
    """A label. Its ``name`` is the user's own, if any, and it has no ``rank`` unless training is known to show it."""

    name: str | None
    rank: int | None
    logit: float
    probability: float


@dataclass(frozen=True)
class EpisodeExplanation(Study):
    """Why one label won an episode. All parts are logits: positive for the ``answer``, and negative for its ``rival``.

    Attributes:
        answer: The label that won, among all outputs.
        right: The right label. None for an episode of your own that was given no answer.
        rival: The label that the answer is set against: the right one if that lost, and otherwise the runner-up.
        lead: The answer's logit less the rival's.
        context: The context's labels, in order.
        labels: The ``name``, ``rank``, ``logit`` and ``probability`` of each of those labels.
        layers: What each layer's ``heads`` and its ``MLP`` add to the lead.
        sources: The lead, split by what the heads read and among the other parts. They sum to it.
        heads: What each head adds to the lead.
        attention: Each head's attention to the answer's label and to the rival's, where the context shows them.
        pictures: The episode's ``pixels``, and whether they are ``real`` or stand-ins.

    Examples:
        >>> why = mechicl.explain_episode(model, episodes[0])
        >>> list(why.tables()), abs(sum(why.sources.values()) - why.lead) < 1e-3
        (['labels', 'sources', 'layers', 'heads'], True)
    """

    answer: int
    right: int | None
    rival: int
    lead: float
    context: list[int]
    labels: dict[int, Candidate]
    layers: dict[str, list[float]]
    sources: dict[Source, float]
    heads: dict[str, float]
    attention: dict[Source, dict[str, float]]
    pictures: Pictures = field(repr=False)

    def measurements(self) -> dict[str, Any]:
        return super().measurements() | {"stand_ins": not self.pictures.real}

    def tables(self) -> dict[str, Table]:
        sources = {(self._source_name(source),): part for source, part in self.sources.items()}
        layers = {(layer, kind): part for kind, parts in self.layers.items() for layer, part in enumerate(parts)}
        heads: dict[tuple[str, str], float] = {}
        for head in self._largest_heads():
            heads[head, "logits"] = self.heads[head]
            for place, attention in self.attention.items():
                heads[head, f"attention to {self._name(self._label_at(place))}"] = attention[head]
        caption = f"The lead of {self._name(self.answer)} over {self._name(self.rival)}, by source."
        return {
            "labels": self._labels_table(),
            "sources": Table.of(caption, ["source"], sources, across=None, heading="logits", spec="+z.2f"),
            "layers": Table.of("What each layer adds to it.", ["layer", "part"], layers, spec="+z.2f"),
            "heads": Table.of(
                "The heads that add or take most.", ["head", "measure"], heads, specs={"logits": "+z.2f"}
            ),
        }

    def summary(self) -> list[str]:
        layers = {
            f"the {kind} of layer {layer}": part
            for kind, parts in self.layers.items()
            for layer, part in enumerate(parts)
        }
        sources = {self._source_name(source): part for source, part in self.sources.items()}
        return [
            " ".join([self._outcome(), *self._choice_in_context()]),
            f"By source: {self._largest(sources)}",
            f"By layer: {self._largest(layers)}",
            f"By head: {self._largest(self.heads)}",
            "These are the logits that each part writes itself. An early part may matter more, through later ones.",
        ]

    def figure(self) -> Figure:
        figure = Figure(figsize=(11, 5.4), layout="constrained")
        top, bottom = figure.subfigures(2, height_ratios=(1, 1.7), squeeze=False)[:, 0]
        self._draw_episode(top)
        by_source, by_layer, by_head = bottom.subplots(1, 3, width_ratios=(1, 1.4, 1))
        _draw_bars(by_source, {self._source_name(source): part for source, part in self.sources.items()}, "by source")
        self._draw_layers(by_layer)
        _draw_bars(by_head, {head: self.heads[head] for head in self._largest_heads()}, "by head, the largest")
        bottom.suptitle(
            f"The lead of {self._name(self.answer)} (red) over {self._name(self.rival)} (blue): {self.lead:.2f} logits",
            size=11,
            parse_math=False,
        )
        return figure

    def _name(self, label: int) -> str:
        name = self.labels[label].name
        return f"label {label}" if name is None else f"“{printable(name)}”"

    def _label_at(self, place: Source) -> int:
        return self.answer if place == Source.ANSWER else self.rival

    def _source_name(self, source: Source) -> str:
        named = source in (Source.ANSWER, Source.RIVAL)
        return f"heads reading {self._name(self._label_at(source))}" if named else str(source)

    def _largest_heads(self) -> list[str]:
        return sorted(self.heads, key=lambda head: -abs(self.heads[head]))[:_MOST_HEADS]

    def _described(self, label: int) -> str:
        found = self.labels[label]
        facts = [] if found.rank is None else [f"rank {found.rank:,}"]
        facts += [] if label in self.context else ["not in the context"]
        return f"{self._name(label)} ({', '.join([*facts, f'probability {found.probability:.2g}'])})"

    def _outcome(self) -> str:
        answers = f"The model answers {self._described(self.answer)}"
        lead = f"{self._described(self.rival)}, by {self.lead:.2f} logits."
        if self.right is None:
            return f"{answers}. No label was given as right. It leads the runner-up, {lead}"
        if self.right == self.answer:
            return f"{answers}, which is right. It leads the runner-up, {lead}"
        return f"{answers}, which is wrong. It leads the right one, {lead}"

    def _choice_in_context(self) -> list[str]:
        """For an answer from outside the context, whether the choice within it went wrong too."""
        others = [label for label in self.context if label != self.right]
        if self.answer in self.context or self.right is None or self.right not in self.context or not others:
            return []
        best = max(others, key=lambda label: self.labels[label].logit)
        margin = self.labels[self.right].logit - self.labels[best].logit
        if margin > 0:
            return [f"Within the context it does prefer the right label, by {margin:.2f} over {self._name(best)}."]
        return [f"Within the context it errs too: {self._name(best)} leads the right label by {-margin:z.2f}."]

    def _largest(self, parts: Mapping[str, float]) -> str:
        least = max(_LEAST_SHARE * max(map(abs, parts.values())), _LEAST_LOGITS)
        clauses = []
        for label, sign in ((self.answer, 1), (self.rival, -1)):
            ranked = sorted(parts, key=lambda name: -sign * parts[name])[:_MOST_NAMED]
            named = [f"{name} ({parts[name]:+.2f})" for name in ranked if sign * parts[name] >= least]
            for_it = f"for {self._name(label)}"
            clauses.append(f"the most {for_it} comes from {listed(named)}" if named else f"none does much {for_it}")
        return f"{'; '.join(clauses)}."

    def _labels_table(self) -> Table:
        rows = [
            {
                "label": self._name(label).removeprefix("label "),
                "rank": "" if found.rank is None else f"{found.rank:,}",
                "times_shown": self.context.count(label),
                "logit": found.logit,
                "probability": found.probability,
            }
            for label, found in self.labels.items()
        ]
        caption = "The answer, its rival, and the context's other labels."
        return Table(caption, pd.DataFrame(rows), specs={"probability": ".2g"})

    def _draw_episode(self, figure: SubFigure) -> None:
        colours = {self.answer: _ANSWER_COLOUR, self.rival: _RIVAL_COLOUR}
        *slots, query = figure.subplots(1, len(self.context) + 1)
        for slot, (ax, label) in enumerate(zip(slots, self.context, strict=True)):
            self.pictures.draw(ax, slot, colours.get(label, "0.7"))
            ax.set_xlabel(self._name(label), color=colours.get(label, "0.3"), size=9, parse_math=False)
        self.pictures.draw(query, len(slots), "k")
        query.set_xlabel("query", size=9)
        if self.right is None:
            verdict = "."
        else:
            verdict = ", which is right." if self.right == self.answer else f". Right is {self._name(self.right)}."
        figure.suptitle(f"The model answers {self._described(self.answer)}{verdict}", size=11, parse_math=False)
        figure.supxlabel(self.pictures.notice, size=9, style="italic")

    def _draw_layers(self, ax: Axes) -> None:
        width = 0.8 / len(self.layers)
        for index, (kind, parts) in enumerate(self.layers.items()):
            places = [layer - 0.4 + width * (index + 0.5) for layer in range(len(parts))]
            colours = [_colour(part) for part in parts]
            ax.bar(places, parts, width, color=colours, alpha=1.0 if kind == "heads" else 0.4)
        ax.axhline(0, color="k", linewidth=0.8)
        ax.set(xlabel="layer", ylabel="logits", xticks=range(len(self.layers["heads"])))
        ax.set_title("by layer: heads (dark) and MLP (pale)" if "MLP" in self.layers else "by layer", size=10)
        ax.spines[["top", "right"]].set_visible(False)


def _colour(part: float) -> str:
    return _ANSWER_COLOUR if part > 0 else _RIVAL_COLOUR


def _draw_bars(ax: Axes, parts: Mapping[str, float], title: str) -> None:
    ax.barh(range(len(parts)), list(parts.values()), color=[_colour(part) for part in parts.values()])
    ax.set_yticks(range(len(parts)), list(parts), size=9, parse_math=False)
    ax.axvline(0, color="k", linewidth=0.8)
    ax.set(xlabel="logits", ylim=(len(parts) - 0.5, -0.5))
    ax.set_title(title, size=10)
    ax.spines[["top", "right"]].set_visible(False)
