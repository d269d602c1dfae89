"""The tables of an explanation."""

from mechicl.studies.accuracy.result import SCORINGS
from mechicl.studies.failure.findings import Finding, Winners
from mechicl.studies.failure.names import Component, Source, Sum
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.table import Table

_MOST_UNITS = 3


def accuracy(findings: list[Finding]) -> Table:
    cells = {(each.band, scoring): getattr(each, scoring) for each in findings for scoring in SCORINGS}
    caption = (
        "Accuracy by the frequency rank of the two labels, where 1 is the commonest: against the other label, and over "
        "the full output. An answer is outside if the context does not show it."
    )
    return Table.of(caption, ["band", "measure"], cells)


def right_label(findings: list[Finding]) -> Table:
    cells = {}
    for each in findings:
        for component in (Sum.TOTAL, Component.INDUCTION_HEADS, Component.MLPS):
            cells[each.band, str(component)] = each.right_label[component]
        cells[each.band, "MLPs, own class"] = each.own_class[Component.MLPS]
    caption = (
        "Direct logit attribution of the right label, measured from the mean logit of the trained labels. The last "
        "column shows the label with images of its own class."
    )
    return Table.of(caption, ["band", "component"], cells, spec="z.1f")


def factors(findings: list[Finding], copy_dimensions: int | None) -> Table:
    cells = {(factor, each.band): mean for each in findings for factor, mean in each.factors.items()}
    caption = (
        "The mean of each factor. The copy is attention × (embedding norm × OV gain × V-composition × alignment + "
        "earlier heads + earlier MLPs) ÷ label's LN scale × output norm ÷ final LN scale. The margin adds the next "
        "three terms to it, and takes away the best rival's logit. Both hold exactly in each episode. The copy is what "
        "any head reads at the right label, so it differs from all that the induction heads write. The labels' copy "
        f"vectors fill {copy_dimensions} dimensions."
    )
    return Table.of(caption, ["factor", "band"], cells, intervals=False)


def shortfall(findings: list[Finding], reference_band: str) -> Table:
    others = [finding for finding in findings if finding.band != reference_band]
    cells = {(factor, each.band): part for each in others for factor, part in each.shortfall.items()}
    caption = (
        f"The logits of margin that each factor costs, against the same images under ranks {reference_band}. These "
        "Shapley values add up to the total."
    )
    return Table.of(caption, ["factor", "band"], cells, spec="z.1f")


def winners(by_band: dict[str, Winners]) -> Table:
    cells: dict[tuple[str, str], Estimate | float] = {}
    for band, won in by_band.items():
        cells[band, "episodes"] = won.episodes
        cells[band, "median rank"] = won.ranks[1]
        for kind in ("image", "label"):
            cells[band, f"{kind} likeness"] = won.likeness[kind]
            cells[band, f"{kind}, shuffled"] = won.shuffled_likeness[kind]
    caption = (
        "The outside labels that win. Likeness is a percentile among trained classes and labels: of the winner's "
        "class to the query image, and of its output weights to the right label's. Its control shuffles the winners "
        "among the episodes."
    )
    return Table.of(caption, ["band", "measure"], cells, specs={"episodes": ",.0f", "median rank": ",.0f"})


def winners_margin(by_band: dict[str, Winners]) -> Table:
    cells = {(band, component): part for band, won in by_band.items() for component, part in won.margin.items()}
    caption = "Direct logit attribution of the winner's logit less the right label's, in those episodes."
    return Table.of(caption, ["band", "component"], cells, spec="z.1f", intervals=False)


def winners_sources(by_band: dict[str, Winners]) -> Table:
    cells = {
        (band, path, source): part
        for band, won in by_band.items()
        for path, parts in (("direct", won.sources), ("through MLPs", won.reads))
        for source, part in parts.items()
    }
    caption = "The winner's own logit by its source. The second row splits the MLPs' part by the source that they read."
    return Table.of(caption, ["band", "path", "source"], cells, spec="z.1f", intervals=False)


def winners_neurons(by_band: dict[str, Winners]) -> Table:
    cells = {}
    for band, won in by_band.items():
        for name in sorted(won.mlps, key=lambda name: -won.mlps[name].value)[:_MOST_UNITS]:
            cells[name, "", band] = won.mlps[name]
        for name, neuron in list(won.neurons.items())[:_MOST_UNITS]:
            reads = max((source for source in Source if source != Source.BIASES), key=neuron.reads.__getitem__)
            cells[name, reads, band] = neuron.direct_logit
    caption = "The MLPs and neurons that add most to the winner's logit in each band, and what a neuron mostly reads."
    return Table.of(caption, ["unit", "reads", "band"], cells, intervals=False)


def effects(failing: list[Finding]) -> Table:
    cells = {
        (cause, measure, each.band): getattr(effect, measure)
        for each in failing
        for cause, effect in each.effects.items()
        for measure in ("removed", "control")
    }
    caption = (
        "The share of the gap between the two scorings that each intervention removes. Its control is the largest "
        "bonus to the logits of the context's labels that costs no more IWL, or at most 0.02. An intervention counts "
        "in the verdict if it removes 0.2 or more, and either beats that bonus, or keeps most of IWL and raises "
        "two-choice accuracy by 0.05, which no bonus can. So a share can pass 1."
    )
    return Table.of(caption, ["cause", "measure", "band"], cells)
