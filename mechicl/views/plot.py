"""One function that draws any study."""

import os

from matplotlib.figure import Figure

from mechicl.analysis.circuits import CircuitStudy
from mechicl.analysis.failure.repairs import Repairs
from mechicl.analysis.failure.study import Explanation
from mechicl.errors import MechiclError
from mechicl.views.circuit import plot_circuit
from mechicl.views.failure import plot_explanation, plot_repairs
from probes import save_figure


def plot(study: CircuitStudy | Explanation | Repairs, path: str | os.PathLike[str] | None = None) -> Figure:
    """The figure of what ``study_circuit``, ``explain_failure`` or ``measure_repairs`` returned, saved if asked."""
    match study:
        case CircuitStudy():
            figure = plot_circuit(study)
        case Explanation():
            figure = plot_explanation(study)
        case Repairs():
            figure = plot_repairs(study)
        case _:
            raise MechiclError(f"Cannot plot a {type(study).__name__}: give a study, or call a probe's result.plot().")
    if path is not None:
        save_figure(figure, path)
    return figure
