"""One function that draws any study."""

from matplotlib.figure import Figure

from mechicl.analysis.circuits import CircuitStudy
from mechicl.errors import MechiclError
from mechicl.failure.repairs import Repairs
from mechicl.failure.study import Explanation
from mechicl.figures.circuit import plot_circuit
from mechicl.figures.failure import plot_explanation, plot_repairs


def plot(study: CircuitStudy | Explanation | Repairs) -> Figure:
    """The figure of what ``study_circuit``, ``explain_failure`` or ``measure_repairs`` returned."""
    match study:
        case CircuitStudy():
            return plot_circuit(study)
        case Explanation():
            return plot_explanation(study)
        case Repairs():
            return plot_repairs(study)
    raise MechiclError(f"Cannot plot a {type(study).__name__}: give a study, or call a probe's result.plot().")
