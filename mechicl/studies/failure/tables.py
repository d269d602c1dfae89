"""The study's results as tables and sentences. The commands, the report and the docs all show these."""

from mechicl.studies.failure.findings import Explanation, Finding, Winners
from mechicl.studies.failure.interventions import HYPOTHESES
from mechicl.studies.failure.verdict import counts
from mechicl.studies.forecast.check import ForecastCheck
from mechicl.studies.forecast.fidelity import caveat
from mechicl.studies.history.exposure import Exposure
from mechicl.studies.history.snapshots import History
from mechicl.studies.repair.comparison import Point, Repairs
from mechicl.studies.repair.rewrite import IWL_BUDGET
from mechicl.studies.shared.keys import Cause, Component, Factor, Method, Role, Source, Sum, label_of
from mechicl.text import Table


def _failing(explanation: Explanation) -> list[Finding]:
    return [finding for finding in explanation.findings if finding.effects]


def _winners(explanation: Explanation) -> dict[str, Winners]:
    return {finding.band: finding.winners for finding in explanation.findings if finding.winners}


def accuracy_by_band(explanation: Explanation) -> Table:
    return Table(
        "Accuracy by the frequency rank of the two labels; 1 is the commonest.",
        ["label ranks", "two-choice", "full output", "outside the context"],
        [[each.band, f"{each.two_choice}", f"{each.full}", f"{each.outside}"] for each in explanation.findings],
    )


def right_logit_by_band(explanation: Explanation) -> Table:
    def parts(finding: Finding) -> list[str]:
        found = [finding.right_label[key] for key in (Sum.TOTAL, Component.INDUCTION_HEADS, Component.MLPS)]
        return [f"{part:z.1f}" for part in (*found, finding.own_class[Component.MLPS])]

    return Table(
        "Direct logit attribution of the right label, measured from the mean logit of the trained labels. The last "
        "column shows the label with images of its own class.",
        ["label ranks", "logit", "from induction heads", "from MLPs", "from MLPs, own class"],
        [[each.band, *parts(each)] for each in explanation.findings],
    )


def factors_by_band(explanation: Explanation) -> Table:
    findings, dimensions = explanation.findings, explanation.code_dimensions
    return Table(
        "The mean of each factor. The copy is attention × (embedding norm × OV gain × V-composition × alignment + "
        "earlier heads + earlier MLPs) ÷ label's LN scale × output norm ÷ final LN scale. The margin adds the next "
        "three terms to it, and takes away the best rival's logit. Both hold exactly in each episode. The copy is what "
        "any head reads at the right label, so it differs from all that the induction heads write."
        + (f" The labels' copy vectors fill {dimensions} dimensions." if dimensions else ""),
        ["factor", *(each.band for each in findings)],
        [[label_of(key), *(f"{each.factors[key].value:z.2f}" for each in findings)] for key in findings[0].factors],
    )


def shortfall_by_band(explanation: Explanation) -> Table:
    others = [finding for finding in explanation.findings if finding.band != explanation.anchor]
    return Table(
        f"The logits of margin that each factor costs, against the same images under ranks {explanation.anchor}. "
        "These Shapley values add up to the total.",
        ["factor", *(each.band for each in others)],
        [[key.label, *(f"{each.shortfall[key]:z.1f}" for each in others)] for key in (*Factor, Sum.TOTAL)],
    )


def winners_likeness(explanation: Explanation) -> Table:
    def row(won: Winners) -> list[str]:
        alike = (f"{won.likeness[kind]} / {won.shuffled_likeness[kind].value:.2f}" for kind in ("image", "label"))
        return [str(won.episodes), " / ".join(f"{rank:,}" for rank in won.ranks), *alike]

    return Table(
        "The outside labels that win. Likeness is a percentile among trained classes and labels: of the winner's "
        "class to the query image, and of its output weights to the right label's. After the slash is the same "
        "with the winners shuffled among the episodes.",
        ["label ranks", "episodes", "winner's rank (quartiles)", "image likeness", "label likeness"],
        [[band, *row(won)] for band, won in _winners(explanation).items()],
    )


def winners_margin(explanation: Explanation) -> Table:
    return Table(
        "Direct logit attribution of the winner's logit less the right label's, in those episodes.",
        ["label ranks", "difference", *Component],
        [
            [band, f"{won.margin[Sum.TOTAL]:z.1f}", *(f"{won.margin[group].value:z.1f}" for group in Component)]
            for band, won in _winners(explanation).items()
        ],
    )


def winners_sources(explanation: Explanation) -> Table:
    return Table(
        "The winner's own logit by its source. After the slash is the part of the MLPs' column that comes from "
        "reading that source.",
        ["label ranks", *Source],
        [
            [band, *(f"{won.sources[key]:z.1f} / {won.reads[key].value:z.1f}" for key in Source)]
            for band, won in _winners(explanation).items()
        ],
    )


def winners_neurons(explanation: Explanation) -> Table:
    def row(won: Winners) -> list[str]:
        mlps = sorted(won.mlps, key=lambda name: -won.mlps[name].value)[:3]
        neurons = [
            f"{name} {each.vote.value:z.2f} ({max(list(Source)[:-1], key=each.reads.__getitem__)})"
            for name, each in list(won.neurons.items())[:3]
        ]
        return [", ".join(f"{name} {won.mlps[name].value:z.1f}" for name in mlps), ", ".join(neurons)]

    return Table(
        "The MLPs and neurons that add most to the winner's logit, and what each neuron mostly reads.",
        ["label ranks", "MLPs", "neurons"],
        [[band, *row(won)] for band, won in _winners(explanation).items() if won.mlps],
    )


def effects_by_band(explanation: Explanation) -> Table:
    failing, rows = _failing(explanation), []
    for cause in Cause:
        if found := [each.effects[cause] for each in failing if cause in each.effects]:
            cells = (f"{effect.removed} / {effect.control.value:z.2f}{' *' * counts(effect)}" for effect in found)
            rows.append([cause.label, *cells])
    return Table(
        "The share of the gap between the two scorings that each intervention closes. After the slash is the share "
        "for its control: the largest bonus to the logits of the context's labels that costs no more IWL, or at most "
        "0.02. A star marks an intervention that counts: it closes 0.2 or more, and either beats that bonus, or keeps "
        "most of IWL and raises two-choice accuracy by 0.05, which no bonus can. So a share can pass 1.",
        ["explanation", *(each.band for each in failing)],
        rows,
    )


def evidence_tables(explanation: Explanation) -> list[Table]:
    by_band = right_logit_by_band, factors_by_band, shortfall_by_band
    of_winners = winners_likeness, winners_margin, winners_sources, winners_neurons
    return [table for make in (*by_band, *of_winners, effects_by_band) if (table := make(explanation)).rows]


def methods(explanation: Explanation) -> list[str]:
    tested = [test for test in HYPOTHESES if any(test.name in finding.effects for finding in explanation.findings)]
    return [f"{test.name.label.capitalize()}: {test.claim}. Test: {test.intervention}." for test in tested]


def forecast_summary(check: ForecastCheck) -> str:
    said = (
        f"{len(check.ranks)} labels, spread evenly in log rank, were each measured on {check.episodes:,} episodes. The "
        f"forecast is off by {check.forecast_error:.2f} on average. The baseline, a curve fitted to rank, is off by "
        f"{check.baseline_error:.2f}."
    )
    said = f"{caveat(check.missed_gain)} {said}" if check.missed_gain is not None else said
    if check.forecast_spearman is None or check.baseline_spearman is None:
        return f"{said} The labels are too alike for a rank correlation."
    return f"{said} Their rank correlations are {check.forecast_spearman} and {check.baseline_spearman}."


def repairs_table(found: Repairs) -> Table:
    def row(point: Point) -> list[str]:
        closed = "" if (share := found.gap_closed(point)) is None else f"{share:z.0%}"
        scores = f"{point.icl}", closed, f"{point.two_choice:.2f}", f"{point.iwl}", f"{point.non_bursty}"
        setting = "" if point.setting is None else str(point.setting)
        return [point.repair, setting, *scores, "yes" if found.meets_target(point) else ""]

    return Table(
        "ICL is the mean over the bands of label rank, and IWL is on the ten commonest classes. Non-bursty training "
        f"episodes ask for the recall of other classes too. The target is ICL of {found.target:.2f}, halfway to "
        f"two-choice accuracy ({found.two_choice:.2f}), for at most {IWL_BUDGET} of IWL.",
        ["repair", "setting", "full-output ICL", "gap closed", "two-choice", "IWL", "non-bursty", "meets the target"],
        [row(point) for point in found.points],
    )


def rewrite_summary(found: Repairs) -> str:
    if (after := found.rewritten) is None:
        return f"No rewrite raises this model's ICL for at most {IWL_BUDGET} of IWL."
    before, closed = found.unrepaired, found.gap_closed(after)
    closes = "" if closed is None else f", which closes {closed:.0%} of the gap"
    flat, sparing = (found.best_within_budget(method).icl.value for method in (Method.BONUS, Method.SPARING_BONUS))
    like_it = f", and one that spares the same classes {sparing:.2f}" if found.spared else ""
    return (
        f"The chosen rewrite spares the {found.spared} commonest classes. It takes full-output ICL from {before.icl} "
        f"to {after.icl}{closes}, and IWL from {before.iwl} to {after.iwl}. For at most {IWL_BUDGET} of IWL, a flat "
        f"bonus reaches ICL of {flat:.2f}{like_it}."
    )


def gradients_table(history: History, only: str | None = None) -> Table:
    """For all factors, or ``only`` one."""
    errors = (f"{each.error:.3f} at ranks {each.band}" for each in history.pushes if each.error is not None)
    return Table(
        "How 1,000 more steps would move each factor through a label's own weights, by its role in the episode. A "
        "label is copied when it is the answer and is shown, and recalled when it is the answer and is not shown. A "
        "distractor is shown and is not the answer. Where it is copied, the answer lacks this much probability: "
        f"{', '.join(errors)}.",
        ["label ranks", "factor", *(role.label for role in Role)],
        [
            [each.band, label_of(key), *(f"{by_role[role]}" for role in Role)]
            for each in history.pushes
            for key, by_role in each.moves.items()
            if only in (None, key)
        ],
    )


def exposure_table(exposure: Exposure) -> Table:
    counted = Role.COPIED, Role.RECALLED, Role.DISTRACTOR
    return Table(
        f"The copied logit that one more episode brings each of the {exposure.labels:,} rarest labels, from drawing "
        f"the run's episodes again. With frequency they explain {exposure.explained:.0%} of the variance, and "
        f"with another seed's episodes {exposure.control:.0%}. A run that drew its episodes on a GPU, or whose "
        "weights were edited, will show no such difference.",
        ["episodes", *(role.label for role in counted)],
        [
            [f"{when} step {exposure.onset:,}", *(f"{worth.get(role, '')}" for role in counted)]
            for when, worth in exposure.worth.items()
            if worth
        ],
    )


def history_tables(history: History) -> list[Table]:
    names = {"two_choice": "two-choice", "full": "full output"} | {key: key.label for key in (Sum.COPY, *Factor)}
    steps, tables = ["step", *(f"{each.step:,}" for each in history.snapshots)], []
    for band in history.snapshots[0].bands:
        rows = [[name, *(f"{each.bands[band][key]:z.2f}" for each in history.snapshots)] for key, name in names.items()]
        tables.append(Table(f"Labels of rank {band}.", steps, rows))
    if declines := history.declines:
        columns = ["factor", *(f"{band}, since step {each.best:,}" for band, each in declines.items())]
        rows = [[key.label, *(f"{each.parts[key]:z.1f}" for each in declines.values())] for key in (*Factor, Sum.TOTAL)]
        tables.append(
            Table("The logits of margin lost since the snapshot with the best full-output ICL.", columns, rows)
        )
    return [*tables, gradients_table(history), *([exposure_table(history.lessons)] if history.lessons else [])]
