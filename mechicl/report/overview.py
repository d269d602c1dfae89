"""Every study of one model, as the report shows them."""

from dataclasses import dataclass

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.studies.accuracy.result import Accuracies, Accuracy
from mechicl.studies.accuracy.study import accuracy, beyond_the_bands
from mechicl.studies.failure.study import explain_failure
from mechicl.studies.forecast.check import check_forecast
from mechicl.studies.repair.result import Repairs
from mechicl.studies.repair.study import measure_repairs
from mechicl.studies.shape import Study
from mechicl.task.evaluations import icl_by_band
from mechicl.task.layout import UNTRAINED, LabelRanks

# The repairs and the forecast run the model many times, so they get fewer episodes.
MOST_REPAIR_EPISODES = 128
_FORECAST_LABELS = 32
LEAST_ICL = 0.6
"""Two-choice accuracy below which there is no in-context answer to select."""
LEAST_GAP = 0.1
"""The gap between the two scorings from which a band is said to fail."""


@dataclass(frozen=True)
class Overview:
    """``bands`` are ICL on held-out classes, by the labels' ranks and last under never-trained labels."""

    model: HookedModel
    episodes: int
    seed: int
    bands: list[Accuracy]
    accuracy: Accuracies
    worst: Accuracy | None
    explanation: Study
    repairs: Repairs | None
    forecast: Study | None


def study_model(model: HookedModel, episodes: int, seed: int) -> Overview:
    layout = model.sampler.layout
    explanation = explain_failure(model, episodes, seed)
    # The bands' accuracies are the explanation's, so that the page has one value for each.
    ranks: list[LabelRanks] = [*layout.label_bands(), UNTRAINED]
    found = dict(zip(ranks, explanation.findings, strict=True))
    bands = {each: Accuracy("icl", each, row.two_choice, row.full, row.outside) for each, row in found.items()}
    others = [test for test in beyond_the_bands(layout) if test not in icl_by_band(layout).values()]
    rows = Accuracies([*bands.values(), *(accuracy(model, test, episodes, seed + 1) for test in others)])
    gaps = {each: found[each].gap for each in ranks[:-1] if found[each].two_choice.value >= LEAST_ICL}
    failing = [each for each, gap in gaps.items() if gap.value >= LEAST_GAP and gap.low > 0]
    worst = bands[max(failing, key=lambda each: gaps[each].value)] if failing else None
    fewer = min(episodes, MOST_REPAIR_EPISODES)
    repairs = None
    forecast = None
    if worst:
        try:
            repairs = measure_repairs(model, fewer, seed)
            forecast = check_forecast(model, _FORECAST_LABELS, fewer, seed)
        except MechiclError as refusal:
            say(f"The page will lack a section. {refusal}")
    return Overview(model, episodes, seed, list(bands.values()), rows, worst, explanation, repairs, forecast)
