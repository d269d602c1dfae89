"""Filling in the page."""

from importlib.resources import files

import jinja2
from markupsafe import Markup

from mechicl.report.account import tiers
from mechicl.report.charts import accuracy_chart
from mechicl.report.experiments import rates_table
from mechicl.report.overview import Overview
from mechicl.task.layout import band_name

_STYLES = ("page", "lab", "diagram", "media")
_SCRIPTS = (
    # The model
    "data",
    "transformer",
    "encoder",
    "strokes",
    "tokens",
    "mends",
    "interventions",
    "program",
    "check",
    # What the reader has made of it
    "state",
    "history",
    # What they see
    "elements",
    "pictures",
    "answer",
    "episode",
    "attention",
    "ranks",
    "terms",
    "heads",
    "causes",
    "patch",
    "pad",
    "editor",
    "drawing",
    "experiments",
    "main",
)
"""They become one module in this order, so they share their names."""


def render(overview: Overview, flags: str) -> str:
    """``flags`` open this model, in the commands that the page suggests."""
    model = overview.model
    explanation = overview.explanation
    lab = overview.lab
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mechicl.report", "html"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    evidence = [table for name, table in explanation.tables().items() if name != "accuracy"]
    return environment.get_template("report.html").render(
        overview=overview,
        model=model,
        config=model.config,
        flags=flags,
        data_flag=data_flag(model.config.data),
        band_name=band_name,
        accuracy_chart=accuracy_chart(overview.bands),
        tiers=tiers(explanation),
        tables=[overview.accuracy.tables()["accuracy"], *evidence, *([rates_table(lab.experiments)] if lab else [])],
        styles=_joined("css", _STYLES),
        scripts=_joined("js", _SCRIPTS),
    )


def data_flag(data: str) -> str:
    """What gives a page the real pictures of a model that trained on ``data``."""
    return f"--data {'omniglot' if data == 'omniglot' else 'FOLDER_OF_ITS_IMAGES'}"


def _joined(kind: str, names: tuple[str, ...]) -> Markup:
    folder = files("mechicl.report") / kind
    return Markup("\n".join((folder / f"{name}.{kind}").read_text("utf-8") for name in names))
