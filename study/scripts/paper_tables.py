"""The docs' tables that only omniglot-paper-12l has."""

from mechicl import Accuracy, ConflictStudy, Explanation, ForecastCheck, History, Repairs
from mechicl.studies.failure.findings import Finding
from mechicl.studies.shared.keys import Cause, Factor, Method, label_of
from mechicl.sweeps.tables import Tables
from mechicl.sweeps.views.predictions import outcomes
from mechicl.task.layout import band_name
from study.scripts.paper_study import Study
from study.scripts.paper_trial import COMMON_ARMS, RARE_ARMS, Trial
from study.scripts.results import RESULTS, Rows, read_as, read_result

Outcome = tuple[str, bool]
"""What was measured, and whether the prediction held."""


def _study() -> Study:
    return read_as(Study, "study-paper-12l")


def label_pairs() -> Rows:
    rows = [["label ranks", "two-choice", "full output", "outside the context"]]
    for each in _study().pairs:
        assert each.ranks is not None
        rows.append([band_name(each.ranks), *map(format, (each.two_choice, each.full, each.outside))])
    return rows


def beside_the_paper() -> Rows:
    """The paper's figures are those of its figure 6, at α = 1."""
    commonest, *_, rarest, _ = read_as(Explanation, "explain-paper-12l").findings
    first, *_, last = _study().pairs
    ours: dict[str, Accuracy | Finding] = {"two commonest": first, "ten commonest": commonest}
    ours |= {"two rarest": last, "100 rarest": rarest}
    rows = [["labels", "two-choice ICL", "full-output ICL"], ["the paper's 0 and 1", "0.88", "low, but above chance"]]
    return rows + [[f"our {name}", f"{each.two_choice}", f"{each.full}"] for name, each in ours.items()]


def choices() -> Rows:
    stays = "other images in the context", "another query", "labels not shown"
    rows = [["label ranks", "context's pull", "preference", "two-choice without it", *stays]]
    for band, each in _study().choices.items():
        shares = map(format, (each.without_preference, each.other_context, each.other_query, each.not_shown))
        rows.append([band, f"{each.context:.1f}", f"{each.preference:.1f}", *shares])
    return rows


def recall() -> Rows:
    kinds = {"iwl": "`iwl`", "label_only": "`label_only`", "flipped": "`flipped`"}
    body = [[band, *(format(each[kind]) for kind in kinds)] for band, each in _study().recall.items()]
    return [["class ranks", *kinds.values()], *body]


def measured_alignment() -> Rows:
    found = _study().alignment
    return [["label ranks", *found], ["measured alignment", *(f"{each:.2f}" for each in found.values())]]


def trial(scoring: str) -> Rows:
    """A cell has a figure for each seed."""
    columns = {"before": "before", "after": "after", "usual": "with no extra episodes"}
    columns |= {"unrivalled": "after, with other treated labels barred"} if scoring == "full" else {}
    names = {arm: f"rare: {arm}" for arm in RARE_ARMS} | {arm: f"commonest: {arm}" for arm in COMMON_ARMS}
    rows = [["arm", *columns.values()]]
    for arm, seeds in read_as(Trial, "trial-paper-12l").arms.items():
        cells = (" / ".join(f"{getattr(getattr(each, key), scoring).value:.2f}" for each in seeds) for key in columns)
        rows.append([names.get(arm, "IWL, ten commonest classes" if arm == "iwl" else arm), *cells])
    return rows


def _forecast() -> Outcome:
    found = read_as(ForecastCheck, "forecast-paper-12l-first")
    assert found.correlation is not None and found.advantage is not None
    return format(found.correlation), found.correlation.value >= 0.9 and found.advantage.value > 0


def _misread(rarest: Finding) -> Outcome:
    effect = rarest.effects[Cause.MISREAD_COPY]
    return f"{effect.removed}; the bonus {effect.control.value:.2f}", effect.removed.value >= 0.5 and effect.net.low > 0


def _largest(finding: Finding) -> Outcome:
    largest = max(Factor, key=lambda factor: finding.shortfall[factor].value)
    return label_of(largest), largest == Factor.ALIGNMENT


def _exposure() -> Outcome:
    found = read_as(History, "training-paper-12l").lessons
    assert found is not None
    return f"{found.explained:.2f} against {found.control:.2f}", found.explained >= 2 * found.control


def _repair() -> Outcome:
    found = read_as(Repairs, "repair-paper-12l")
    ours, theirs = (
        found.gap_closed(point or found.unrepaired) or 0
        for point in (found.rewritten, found.best_within_budget(Method.BONUS))
    )
    return f"{ours:.0%}; the bonus {theirs:.0%}", ours >= 0.5 and ours > theirs


def _layer_3() -> Outcome:
    total = sum(read_result("patch-paper-12l-heads")["result"]["values"][3][:-1])
    return f"{total:.2f}, as a sum", total < 0.2


def _ablation() -> Outcome:
    icl, _ = read_result("attention-paper-12l")["ablation"].values()
    ours, random = (row[-1] for row in icl["values"])
    return f"{ours:.3f}; random heads {random:.3f}", ours < 0.55 <= random


def _lessons() -> Outcome:
    found = [each for _, _, each in outcomes(Tables.read(RESULTS / "lessons-12l").of("lessons-12l"))]
    held = all(found[test].min() > found[control].max() for test, control in ((0, 1), (0, 2), (3, 4)))
    return "{:.2f} against {:.2f} and {:.2f}; {:.2f} against {:.2f}".format(*(each.mean() for each in found)), held


def paper_predictions() -> Rows:
    commonest, *_, rarest, _ = read_as(Explanation, "explain-paper-12l").findings
    conflict = read_as(ConflictStudy, "conflict-paper-12l")
    wins, rivals = conflict.presence[0].outcomes.memory, conflict.rivals[-1].memory
    found = {
        "The forecast's rank correlation is 0.9 or more, and beats the baseline's.": _forecast(),
        "For the rarest labels, new output weights close half of the gap, and beat their bonus.": _misread(rarest),
        "Alignment is the largest part of the rarest labels' shortfall.": _largest(rarest),
        "Alignment is the largest part of the commonest labels' shortfall.": _largest(commonest),
        "A rare label's own episodes explain twice as much of its copy's variance as another seed's.": _exposure(),
        "The repair closes half of the gap, and beats a flat bonus of the same cost.": _repair(),
        "Memory wins over 0.8 of the commonest classes' conflicts.": (format(wins), wins.value > 0.8),
        "Under the rarest labels, under a quarter of the rivals are memory's.": (format(rivals), rivals.value < 0.25),
        "Layer 3's heads recover less than 0.2 of the logit difference.": _layer_3(),
        "Ablating the induction heads takes two-choice ICL below 0.55, and as many random heads do not.": _ablation(),
        "In `sweep lessons-12l`, both treatments beat their controls.": _lessons(),
    }
    body = [[said, measured, "held" if held else "**missed**"] for said, (measured, held) in found.items()]
    return [["prediction", "measured", "outcome"], *body]
