"""Every study of one model, as the report shows them."""

from dataclasses import dataclass

from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.studies.accuracy.result import Accuracies, Accuracy
from mechicl.studies.accuracy.study import accuracy, beyond_the_bands
from mechicl.studies.circuit.result import CircuitStudy
from mechicl.studies.circuit.study import study_circuit
from mechicl.studies.failure.findings import Finding, has_icl
from mechicl.studies.failure.result import Explanation
from mechicl.studies.failure.study import explain
from mechicl.studies.forecast.check import compare_forecast
from mechicl.studies.forecast.fidelity import missed_gain
from mechicl.studies.forecast.result import ForecastCheck
from mechicl.studies.repair.result import Repairs
from mechicl.studies.repair.study import compare_repairs
from mechicl.studies.shared.reference import Reference
from mechicl.task.evaluations import icl_by_band
from mechicl.task.layout import UNTRAINED
from probes import ProbeError

# The searches and the repairs run the model many times, so they get fewer episodes.
MOST_CIRCUIT_EPISODES = 70
MOST_REPAIR_EPISODES = 128
_FORECAST_LABELS = 32


@dataclass(frozen=True)
class Overview:
    reference: Reference
    episodes: int
    accuracy: Accuracies
    explanation: Explanation
    circuits: list[CircuitStudy]
    repairs: Repairs | None
    forecast: ForecastCheck | None

    @property
    def worst(self) -> Finding | None:
        """The trained band with the widest gap, among those that fail."""
        failing = (finding for finding in self.explanation.findings[:-1] if finding.effects)
        return max(failing, key=lambda finding: finding.gap.value, default=None)


def study_model(model: HookedModel, episodes: int, seed: int) -> Overview:
    reference = Reference(model, seed)
    explanation = explain(reference, episodes)
    # The bands' accuracies are the explanation's, so that the page has one value for each.
    rows = [
        Accuracy("icl", band.ranks or UNTRAINED, found.two_choice, found.full, found.outside)
        for band, found in zip((*reference.bands, reference.untrained), explanation.findings, strict=True)
    ]
    others = (test for test in beyond_the_bands(reference.layout) if test not in icl_by_band(reference.layout).values())
    rows += [accuracy(model, test, episodes, seed + 1) for test in others]
    circuits = []
    if any(has_icl(finding.two_choice) for finding in explanation.findings):
        for counterfactual in ("swap-labels", "swap-images"):
            say(f"Finding the circuit under {counterfactual} ...")
            try:
                circuits.append(study_circuit(model, counterfactual, min(episodes, MOST_CIRCUIT_EPISODES), seed))
            except ProbeError as refusal:
                say(f"The page will lack that circuit. {refusal}")
    fewer = min(episodes, MOST_REPAIR_EPISODES)
    repairs = None
    if explanation.failing and explanation.induction_heads:
        repairs = compare_repairs(reference, fewer, {})
    forecast = None
    if explanation.failing and missed_gain(reference) is None:
        forecast = compare_forecast(reference, _FORECAST_LABELS, fewer)
    return Overview(reference, episodes, Accuracies(rows), explanation, circuits, repairs, forecast)
