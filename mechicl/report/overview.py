"""Every study of one model, as the report shows them."""

from dataclasses import dataclass

from mechicl.model.hooked import HookedModel
from mechicl.progress import progress, say
from mechicl.report.lab import CannotRun, Lab, build_lab
from mechicl.studies.accuracy.result import Accuracies, Accuracy
from mechicl.studies.accuracy.study import accuracy, beyond_the_bands
from mechicl.studies.failure.study import explain_failure
from mechicl.studies.shape import Study
from mechicl.task.evaluations import icl_by_band
from mechicl.task.layout import UNTRAINED, LabelRanks

_LEAST_ICL = 0.6
"""Two-choice accuracy below which there is no in-context answer to select."""
_LEAST_GAP = 0.1
"""The gap between the two scorings from which a band is said to fail."""


@dataclass(frozen=True)
class Overview:
    """``bands`` are ICL on held-out classes, by the labels' ranks and last under never-trained labels.

    ``worst`` is the trained band with the widest gap, if any fails. Without a ``lab``, ``refusal`` says why.
    """

    model: HookedModel
    episodes: int
    seed: int
    bands: list[Accuracy]
    accuracy: Accuracies
    has_icl: bool
    worst: Accuracy | None
    explanation: Study
    lab: Lab | None
    refusal: str


def study_model(model: HookedModel, episodes: int, seed: int) -> Overview:
    layout = model.sampler.layout
    explanation = explain_failure(model, episodes, seed)
    # The bands' accuracies are the explanation's, so that the page has one value for each.
    ranks: list[LabelRanks] = [*layout.label_bands(), UNTRAINED]
    found = dict(zip(ranks, explanation.findings, strict=True))
    bands = {each: Accuracy("icl", each, row.two_choice, row.full, row.outside) for each, row in found.items()}
    others = [test for test in beyond_the_bands(layout) if test not in icl_by_band(layout).values()]
    rows = Accuracies([*bands.values(), *(accuracy(model, test, episodes, seed + 1) for test in others)])
    has_icl = any(row.two_choice.value >= _LEAST_ICL and row.two_choice.low > 0.5 for row in bands.values())
    gaps = {each: found[each].gap for each in ranks[:-1]}
    failing = [each for each, gap in gaps.items() if has_icl and gap.value >= _LEAST_GAP and gap.low > 0]
    worst = bands[max(failing, key=lambda each: gaps[each].value)] if failing else None
    lab = None
    refusal = ""
    try:
        with progress("Running the guided experiments", None):
            lab = build_lab(model, episodes, seed)
    except CannotRun as error:
        refusal = str(error)
        say(f"The page will describe the model, but not run it. {refusal}")
    return Overview(model, episodes, seed, list(bands.values()), rows, has_icl, worst, explanation, lab, refusal)
