"""An explanation of the selection failure, and how it is shown."""

from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure, FigureBase

from mechicl.studies.failure.diagram import Box, boxes, draw_diagram
from mechicl.studies.failure.findings import Finding
from mechicl.studies.failure.names import Cause
from mechicl.studies.failure.plots import draw_findings
from mechicl.studies.failure.verdict import causes, judge
from mechicl.studies.shape import Study
from mechicl.studies.table import Table, nonempty
from mechicl.text import print_text


@dataclass(frozen=True)
class Explanation(Study):
    """What `explain_failure` returns. `show` prints the verdict and two of its tables.

    Attributes:
        previous_token_heads: The heads with that pattern, best first, before the first induction head.
        same_class_heads: The heads with that pattern, best first.
        induction_heads: The induction heads, best first.
        has_mlps: False for a model that is attention only.
        reference_band: The band that the others are compared with. It is the middle ranks, unless they fail and
            another band does far better.
        findings: One for each band, and last for the labels that training never shows. Each has its ``band``; the
            accuracies ``two_choice``, ``full`` and ``outside``, and their ``gap``; and the ``factors`` of the leading
            label's margin, with the ``shortfall`` that each causes. One that fails also has the ``effects`` of the
            interventions, the ``foresight`` with which each cause picks out the failing episodes, and the wrong labels
            that are ``winners``.
        episodes: Episodes of each band.
        bonus: The control's size, in logits for each showing of a label, if some band fails.

    Examples:
        >>> explanation.findings[0].band, explanation.findings[-1].band
        ('1 to 10', 'never trained')
    """

    previous_token_heads: list[str]
    same_class_heads: list[str]
    induction_heads: list[str]
    has_mlps: bool
    reference_band: str
    findings: list[Finding]
    episodes: int
    bonus: float | None

    @property
    def failing(self) -> list[Finding]:
        """The bands whose failure was put to the interventions."""
        return [finding for finding in self.findings if finding.effects]

    @property
    def roles(self) -> list[Box]:
        """The boxes of its diagram."""
        return boxes(self.previous_token_heads, self.same_class_heads, self.induction_heads, self.has_mlps)

    def measurements(self) -> dict[str, Any]:
        return super().measurements() | {"causes": {each.band: causes(each) for each in self.failing}}

    def tables(self) -> dict[str, Table]:
        findings = self.findings
        failing = self.failing
        measures = "two_choice", "full", "outside", "gap"
        return nonempty(
            accuracy=Table.of(
                "How often it prefers the right label of two, gives it, and gives neither, with 95% intervals.",
                ["band", "measure"],
                {(each.band, measure): getattr(each, measure) for each in findings for measure in measures},
            ),
            effects=Table.of(
                "The share of the gap that closes when each cause is undone. The query attends only to the label "
                "that it favours, or all output weights get one length. The control is a flat bonus to the "
                "context's labels.",
                ["band", "intervention"],
                {(each.band, name): effect.removed for each in failing for name, effect in each.effects.items()},
            ),
            foresight=Table.of(
                "How well each cause picks out the episodes that are answered from outside, by the favoured label's "
                "attention or by the length of its output weights. This is the area under the ROC curve, and "
                "0.5 is chance.",
                ["band", "cause"],
                {(each.band, name): area for each in failing for name, area in each.foresight.items()},
            ),
            winners=Table.of(
                "How often a winner from outside is still among the ten best outside, by what the episode keeps.",
                ["band", "kept"],
                {
                    (each.band, kept): share
                    for each in failing
                    if each.winners
                    for kept, share in each.winners.stays.items()
                },
            ),
            factors=Table.of(
                "The attention to the favoured label and to none, and the leading label's margin, which is "
                "alignment × output norm + bias − best rival.",
                ["band", "factor"],
                {(each.band, name): mean for each in findings for name, mean in each.factors.items()},
                intervals=False,
            ),
            shortfall=Table.of(
                f"The logits of margin that each factor costs, against ranks {self.reference_band}.",
                ["band", "factor"],
                {(each.band, name): part for each in failing for name, part in each.shortfall.items()},
                spec="z.1f",
            ),
        )

    def summary(self) -> list[str]:
        return judge(self.findings, self.episodes, self.reference_band)

    def show(self) -> None:
        for paragraph in self.summary():
            print_text(paragraph)
        print()
        for name, table in self.tables().items():
            if name in ("accuracy", "effects"):
                table.show()

    def figure(self) -> Figure:
        """The diagram, above the failure by band and what closes it."""
        figure = Figure(figsize=(12, 7.6), layout="constrained")
        rows = figure.add_gridspec(2, 1, height_ratios=(3.2, 4.4))
        self._draw_diagram(figure.add_subfigure(rows[0]))
        draw_findings(figure.add_subfigure(rows[1]), self.findings)
        return figure

    def diagram(self) -> Figure:
        """The top of the figure by itself: the roles, with this model's heads, and the step at which each band fails.

        The heads are found by their attention. Scrubbing has tested the roles in ``omniglot-paper-12l`` alone.
        """
        figure = Figure(figsize=(12, 3.2), layout="constrained")
        self._draw_diagram(figure)
        return figure

    def _draw_diagram(self, figure: FigureBase) -> None:
        lost = {cause: [each.band for each in self.failing if causes(each)[:1] == [cause]] for cause in Cause}
        draw_diagram(figure, self.roles, lost)
