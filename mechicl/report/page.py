"""Filling in the page."""

import jinja2

from mechicl.report.charts import chart, svg
from mechicl.report.overview import MOST_CIRCUIT_EPISODES, MOST_REPAIR_EPISODES, Overview
from mechicl.report.pictures import command_for_pictures
from mechicl.report.viewer import viewer_data
from mechicl.studies.accuracy.tables import accuracy_table
from mechicl.studies.circuit.views import plot_diagram
from mechicl.studies.failure.plots import draw_accuracy, draw_forecast, draw_logits, draw_repairs, plot_mechanism
from mechicl.studies.failure.tables import evidence_tables, forecast_summary, methods, rewrite_summary
from mechicl.studies.failure.verdict import unexplained, verdict
from mechicl.studies.repair.comparison import DESCRIPTION
from mechicl.task.kinds import COUNTERFACTUALS


def render(overview: Overview) -> str:
    model, explanation, repairs = overview.reference.model, overview.explanation, overview.repairs
    forecast, worst = overview.forecast, overview.worst
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mechicl.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        name=model.cfg.model_name,
        config=model.config,
        steps=model.steps_trained,
        labels=model.cfg.d_vocab,
        episodes=overview.episodes,
        circuit_episodes=min(overview.episodes, MOST_CIRCUIT_EPISODES),
        repair_episodes=min(overview.episodes, MOST_REPAIR_EPISODES),
        seed=overview.reference.seed,
        worst=worst,
        accuracy=accuracy_table(overview.accuracy),
        accuracy_chart=chart(draw_accuracy, explanation),
        verdict=verdict(explanation),
        unexplained=unexplained(explanation),
        logits_chart=chart(draw_logits, explanation),
        diagram=worst and svg(plot_mechanism(explanation)),
        evidence=evidence_tables(explanation) if worst else [],
        methods=methods(explanation),
        forecast=forecast and (forecast_summary(forecast), chart(draw_forecast, forecast, key_columns=1)),
        circuits=[
            (each, COUNTERFACTUALS[each.counterfactual], svg(plot_diagram(each), crop=True))
            for each in overview.circuits
        ],
        repairs=repairs and (rewrite_summary(repairs), chart(draw_repairs, repairs, key_columns=2)),
        repair_description=DESCRIPTION,
        command_for_pictures=command_for_pictures(model),
        viewer=viewer_data(overview.reference, worst.band if worst else None),
    )
