"""What the study of a language model's copying found, as tables and a figure."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mechicl.studies.shape import Study
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table, nonempty
from probes import CopyingExplanation

MEASURES = {"two_choice": "two-choice", "full": "full output", "outside": "answer outside"}
_REPAIR_MEASURES = {"repaired": "those tokens", "others": "other tokens", "loss added": "loss added"}
_LONGEST_TOKEN = 40
_FAILING = 0.25


@dataclass(frozen=True)
class Token:
    """One token's forecast, and the measures of ``probes.measure_copying``."""

    id: int
    text: str
    forecast: float
    two_choice: float
    full: float
    outside: float


@dataclass(frozen=True)
class Band:
    """The number of tokens that were drawn from it, and their mean measures."""

    tokens: int
    two_choice: Estimate
    full: Estimate
    outside: Estimate


@dataclass(frozen=True)
class Repair:
    """``rows`` has, for each change, the accuracy on the ``repaired`` tokens and on ``others``, the ``loss added`` to
    the ``loss`` on the text, and the size of any ``bonus``."""

    tokens: int
    text_tokens: int
    loss: float
    rows: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class CopyingStudy(Study):
    """A ``sample`` of the vocabulary, and the ``worst`` of the ``candidates`` by the forecast.

    ``correlations`` are those of several predictors with the sample's full-output accuracy, and ``error`` is the
    forecast's. Where there is no ``explanation``, ``unexplained`` says why.
    """

    model: str
    vocabulary: int
    candidates: int
    ranked_by: str
    bands: dict[str, Band]
    sample: list[Token]
    worst: list[Token]
    correlations: dict[str, Estimate | None]
    error: Estimate
    reliability: float | None
    explanation: CopyingExplanation | None
    unexplained: str | None
    worst_first: list[int] = field(repr=False)
    repair: Repair | None = None

    def tables(self) -> dict[str, Table]:
        tables = {"bands": self._bands(), "failing": self._failing(), "predictors": self._predictors()}
        if self.explanation is not None:
            tables["sources"] = _sources(self.explanation)
            tables["shortfall"] = _shortfall(self.explanation)
            tables |= nonempty(shares=_shares(self.explanation))
        if self.repair is not None:
            tables["repair"] = _repair(self.repair)
        return tables

    def summary(self) -> list[str]:
        return [self.unexplained] if self.unexplained else []

    def figure(self) -> Figure:
        figure = Figure(figsize=(3.8, 3.8), layout="constrained")
        ax = figure.subplots()
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        ax.scatter([token.forecast for token in self.sample], [token.full for token in self.sample], s=12, alpha=0.5)
        correlation = self.correlations["forecast"]
        title = self.model[-36:] + (f"\nrank correlation {correlation.value:.2f}" if correlation else "")
        ax.set_title(title, size=10, parse_math=False)
        ax.set(xlabel="forecast", ylabel="measured full-output accuracy", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        return figure

    def _bands(self) -> Table:
        ranked = "by their counts" if self.ranked_by == "count" else "by their ids, which roughly follow frequency"
        return Table.of(
            f"Tokens are ranked {ranked}. Two-choice accuracy compares the right label with the other one, and full "
            "output with every token. An answer outside is neither label.",
            ["band", "tokens", "measure"],
            {
                (name, band.tokens, title): getattr(band, measure)
                for name, band in self.bands.items()
                for measure, title in MEASURES.items()
            },
        )

    def _failing(self) -> Table:
        failing = list({token.id: token for token in self.worst + self.sample if token.full <= _FAILING}.values())
        rows = [asdict(token) | {"text": _escaped(token.text)} for token in failing[: len(self.worst)]]
        frame = pd.DataFrame(rows, columns=[each.name for each in fields(Token)])
        return Table(
            f"Tokens that the model copies in at most {_FAILING:.0%} of the prompts, among those drawn and the "
            f"{len(self.worst)} worst by the forecast of {self.candidates:,}: "
            + (f"{len(failing)}, of which these come first. --json has them all." if failing else "none."),
            frame[["text", "id", "forecast", *MEASURES]].rename(columns={"text": "token"} | MEASURES),
        )

    def _predictors(self) -> Table:
        ceiling = "cannot be told"
        if self.reliability is not None:
            ceiling = f"is {self.reliability:.2f}, so about {self.reliability**0.5:.2f} is the best possible"
        constant = [name for name, found in self.correlations.items() if found is None]
        return Table.of(
            f"What predicts a drawn token's full-output accuracy. The measurement's reliability {ceiling}. The "
            f"forecast's mean error is {self.error}."
            + (f" These have no correlation, since one side does not vary: {', '.join(constant)}." if constant else ""),
            ["predictor"],
            {(name,): found for name, found in self.correlations.items()},
            across=None,
            heading="rank correlation",
        )


def _escaped(token: str) -> str:
    """In ASCII and in quotes, so that no token can pass for another."""
    return ascii(token[:_LONGEST_TOKEN]) + "..." * (len(token) > _LONGEST_TOKEN)


def _sources(found: CopyingExplanation) -> Table:
    ablated = Estimate.of(found.ablation.select(group="ranked"))
    control = Estimate.of(found.ablation.select(group="random"))
    return Table(
        f"Induction heads: {' '.join(found.heads)}. On the {found.reference}, ablating them takes two-choice "
        f"accuracy from {found.ablation.baselines['intact']:.2f} to {ablated}, and as many random heads to {control}. "
        "They copy so many logits from each source at the label's position:",
        found.sources.to_frame(),
        across="band",
    )


def _shortfall(found: CopyingExplanation) -> Table:
    frame = found.shortfall.to_frame()
    return Table(
        f"The logits of margin over the best rival that each factor loses, against the {found.reference}.",
        frame[frame["band"] != found.reference],
        across="band",
        spec="z.1f",
    )


def _shares(found: CopyingExplanation) -> Table:
    cells = {}
    for band in found.shortfall.axes["band"]:
        lost = found.shortfall.select(band=band)
        whole = Estimate.of(lost.select(factor="all"))
        if whole.low > 0:
            for factor, part in zip(lost.axes["factor"], lost.values.tolist(), strict=True):
                cells[factor, band] = part / whole.value
    return Table.of(
        "Where a band surely falls short, each factor's share of that.", ["factor", "band"], cells, spec="z.0%"
    )


def _repair(repair: Repair) -> Table:
    cells: dict[tuple[str, ...], Any] = {}
    for change, row in repair.rows.items():
        name = f"{change}, of {row['bonus']:.1f}" if "bonus" in row else change
        cells |= {(name, title): row.get(measure) for measure, title in _REPAIR_MEASURES.items()}
    return Table.of(
        f"Repairing the {repair.tokens:,} worst tokens by the forecast: full-output accuracy, and the loss added to "
        f"the {repair.loss:.2f} nats of {repair.text_tokens:,} other tokens of the text.",
        ["change", "measure"],
        cells,
        specs={"loss added": "z.4f"},
    )
