"""Filling in the page."""

from functools import partial

import jinja2

from mechicl.report.charts import chart, svg
from mechicl.report.overview import MOST_CIRCUIT_EPISODES, MOST_REPAIR_EPISODES, Overview
from mechicl.report.pictures import command_for_pictures
from mechicl.report.viewer import viewer_data
from mechicl.studies.failure.plots import draw_accuracy, draw_logits
from mechicl.studies.failure.verdict import unexplained
from mechicl.studies.repair.result import DESCRIPTION
from mechicl.task.kinds import COUNTERFACTUALS


def render(overview: Overview) -> str:
    model = overview.reference.model
    explanation = overview.explanation
    repairs = overview.repairs
    forecast = overview.forecast
    worst = overview.worst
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
        accuracy=overview.accuracy.tables()["accuracy"],
        accuracy_chart=chart(partial(draw_accuracy, findings=explanation.findings)),
        verdict=explanation.summary(),
        unexplained=unexplained(explanation.findings),
        logits_chart=chart(partial(draw_logits, findings=explanation.findings)),
        diagram=worst and svg(explanation.diagram()),
        evidence=[table for name, table in explanation.tables().items() if name != "accuracy"],
        methods=explanation.methods(),
        forecast=forecast and (" ".join(forecast.summary()), chart(forecast.draw, key_columns=1)),
        circuits=[
            (each, COUNTERFACTUALS[each.counterfactual], svg(each.diagram(), crop=True)) for each in overview.circuits
        ],
        repairs=repairs and (" ".join(repairs.summary()), chart(repairs.draw, key_columns=2)),
        repair_description=DESCRIPTION,
        command_for_pictures=command_for_pictures(model),
        viewer=viewer_data(overview.reference, worst.band if worst else None),
    )
