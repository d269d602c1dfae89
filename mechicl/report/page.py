"""Filling in the page."""

from functools import partial

import jinja2

from mechicl.report.charts import chart, draw_bands, svg
from mechicl.report.overview import MOST_REPAIR_EPISODES, Overview
from mechicl.report.pictures import command_for_pictures
from mechicl.report.viewer import viewer_data
from mechicl.studies.repair.result import DESCRIPTION
from mechicl.task.layout import band_name


def render(overview: Overview) -> str:
    model = overview.model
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
        repair_episodes=min(overview.episodes, MOST_REPAIR_EPISODES),
        seed=overview.seed,
        worst=worst,
        band_name=band_name,
        accuracy=overview.accuracy.tables()["accuracy"],
        accuracy_chart=chart(partial(draw_bands, bands=overview.bands), key_columns=2),
        verdict=explanation.summary(),
        diagram=svg(explanation.figure()),
        evidence=[table for name, table in explanation.tables().items() if name != "accuracy"],
        forecast=forecast and (" ".join(forecast.summary()), svg(forecast.figure())),
        repairs=repairs and (" ".join(repairs.summary()), chart(repairs.draw, key_columns=2)),
        repair_description=DESCRIPTION,
        command_for_pictures=command_for_pictures(model),
        viewer=viewer_data(model, overview.seed, band_name(worst.ranks) if worst and worst.ranks else None),
    )
