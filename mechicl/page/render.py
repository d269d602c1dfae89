"""Running every study on a checkpoint, and filling in the page."""

import io
from contextlib import suppress

import jinja2
from matplotlib.figure import Figure

from mechicl.analysis.accuracy import measure_accuracy
from mechicl.analysis.circuits import study_circuit
from mechicl.episodes.kinds import COUNTERFACTUALS
from mechicl.evaluate import COLUMNS, table_row
from mechicl.failure.repairs import DESCRIPTION, measure_repairs
from mechicl.failure.study import explain_failure, has_icl
from mechicl.failure.subject import Subject
from mechicl.failure.tables import Table, explanation_tables, methods
from mechicl.failure.verdict import verdict
from mechicl.figures.circuit import plot_circuit
from mechicl.figures.failure import plot_explanation, plot_repairs
from mechicl.model.hooked import HookedModel
from mechicl.page.viewer import data_uri, viewer_data
from mechicl.progress import say
from probes.moments import NoGap

# The searches and the repairs run the model many times, and these keep the page within three minutes.
_MOST_CIRCUIT_EPISODES, _MOST_REPAIR_EPISODES = 70, 128


def _png(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return data_uri(buffer.getvalue())


def render(model: HookedModel, episodes: int, seed: int) -> str:
    rows = [table_row(row) for row in measure_accuracy(model, episodes, seed + 1)]
    explanation = explain_failure(model, episodes, seed)
    failing = any(finding.effects for finding in explanation.findings)
    circuits, circuit_episodes = [], min(episodes, _MOST_CIRCUIT_EPISODES)
    if any(has_icl(finding.two_choice) for finding in explanation.findings):
        for counterfactual in ("swap-labels", "swap-images"):
            say(f"Finding the circuit under {counterfactual} ...")
            with suppress(NoGap):
                study = study_circuit(model, counterfactual, circuit_episodes, seed)
                circuits.append((study, COUNTERFACTUALS[counterfactual], _png(plot_circuit(study))))
    repair_episodes = min(episodes, _MOST_REPAIR_EPISODES)
    repairs = measure_repairs(model, repair_episodes, seed) if failing and explanation.induction_heads else None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mechicl.page", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        name=model.cfg.model_name,
        config=model.config,
        episodes=episodes,
        circuit_episodes=circuit_episodes,
        repair_episodes=repair_episodes,
        seed=seed,
        accuracy=Table("Ranks are the labels' for ICL and the classes' for IWL; 1 is the commonest.", COLUMNS, rows),
        verdict=verdict(explanation),
        failure_figures=[_png(plot_explanation(explanation, stacked)) for stacked in (False, True)],
        failure_tables=explanation_tables(explanation) if failing else [],
        methods=methods(),
        circuits=circuits,
        repairs=repairs,
        repair_description=DESCRIPTION,
        repair_figure=repairs and _png(plot_repairs(repairs)),
        viewer=viewer_data(Subject(model, seed)),
    )
