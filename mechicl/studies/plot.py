"""One function that draws any study."""

import os

from matplotlib.figure import Figure

from mechicl.errors import MechiclError
from mechicl.studies.circuit.study import CircuitStudy
from mechicl.studies.circuit.views import plot_circuit
from mechicl.studies.conflict.plots import plot_conflict
from mechicl.studies.conflict.study import ConflictStudy
from mechicl.studies.failure.findings import Explanation
from mechicl.studies.failure.plots import plot_explanation, plot_forecast, plot_history, plot_repairs
from mechicl.studies.forecast.check import ForecastCheck
from mechicl.studies.history.snapshots import History
from mechicl.studies.repair.comparison import Repairs
from mechicl.studies.top_activations.plots import plot_top_activations
from mechicl.studies.top_activations.study import TopActivations
from probes import save_figure


def plot(
    study: CircuitStudy | ConflictStudy | Explanation | ForecastCheck | History | Repairs | TopActivations,
    path: str | os.PathLike[str] | None = None,
) -> Figure:
    """Draws a study.

    Args:
        study: What `study_circuit`, `study_conflict`, `explain_failure`, `check_forecast`, `trace_training`,
            `measure_repairs` or `top_activations` returned.
        path: Where to save it, if anywhere. The name ends in .png, .svg or .pdf.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> figure = mechicl.plot(explanation, "explanation.png")
    """
    match study:
        case CircuitStudy():
            figure = plot_circuit(study)
        case ConflictStudy():
            figure = plot_conflict(study)
        case Explanation():
            figure = plot_explanation(study)
        case ForecastCheck():
            figure = plot_forecast(study)
        case History():
            figure = plot_history(study)
        case Repairs():
            figure = plot_repairs(study)
        case TopActivations():
            figure = plot_top_activations(study)
        case _:
            raise MechiclError(
                f"Cannot plot this {type(study).__name__}: give a study, or call a probe's result.plot()."
            )
    if path is not None:
        save_figure(figure, path)
    return figure
