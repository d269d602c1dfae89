"""Every study of one model, as the report shows them."""

from dataclasses import dataclass

from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.report.lab import CannotRun, Lab, build_lab
from mechicl.studies.accuracy.result import Accuracies, Accuracy
from mechicl.studies.accuracy.study import accuracy, beyond_the_bands
from mechicl.studies.failure.findings import has_icl
from mechicl.studies.failure.result import Explanation
from mechicl.studies.failure.study import explain_failure
from mechicl.task.evaluations import icl_by_band
from mechicl.task.layout import UNTRAINED, LabelRanks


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
    explanation: Explanation
    lab: Lab | None
    refusal: str


def study_model(model: HookedModel, episodes: int, seed: int) -> Overview:
    layout = model.sampler.layout
    explanation = explain_failure(model, episodes, seed)
    # The bands' accuracies are the explanation's, so that the page has one value for each.
    ranks: list[LabelRanks] = [*layout.label_bands(), UNTRAINED]
    bands = {
        found.band: Accuracy("icl", each, found.two_choice, found.full, found.outside)
        for each, found in zip(ranks, explanation.findings, strict=True)
    }
    others = [test for test in beyond_the_bands(layout) if test not in icl_by_band(layout).values()]
    rows = Accuracies([*bands.values(), *(accuracy(model, test, episodes, seed + 1) for test in others)])
    learns = any(has_icl(found.two_choice) for found in explanation.findings[:-1])
    widest = max(explanation.failing, key=lambda found: found.gap.value, default=None)
    worst = bands[widest.band] if widest else None
    lab = None
    refusal = ""
    try:
        lab = build_lab(model, explanation, seed, with_program=learns)
    except CannotRun as error:
        refusal = str(error)
        say(f"The page will describe the model, but not run it. {refusal}")
    return Overview(model, episodes, seed, list(bands.values()), rows, learns, worst, explanation, lab, refusal)
