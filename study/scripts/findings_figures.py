"""Draw the figures of study/README.md, one for each claim, from the results in docs/results."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl import Estimate, Explanation, ForecastCheck
from mechicl.studies.failure.plots import FULL_OUTPUT, TWO_CHOICE, draw_accuracy, draw_forecast
from mechicl.task.layout import band_name
from study.scripts import long_run
from study.scripts.paper_study import Study
from study.scripts.paper_trial import COMMON_ARMS, RARE_ARMS, Trial
from study.scripts.results import ROOT, read_as, read_result

_STEPS = "training steps, thousands"


def _panels(count: int, height: float = 3.6, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.2 * count, height), layout="constrained")
    return figure, figure.subplots(1, count, **options)


def _over_steps(*keys: str) -> pd.Series:
    """A measurement of the long run, by its keys there, over thousands of steps."""
    rows = pd.json_normalize(long_run.measurements(long_run.RECORD))
    return rows[".".join([*keys, "value"])].set_axis(rows.step / 1000)


def _with_bars(ax: Axes, points: list[Estimate], **style: Any) -> None:
    values, low, high = np.array([[each.value, each.low, each.high] for each in points]).T
    ax.errorbar(range(len(points)), values, (values - low, high - values), marker="o", markersize=4, **style)


def failure() -> Figure:
    figure, ax = _panels(1, 4.8)
    draw_accuracy(ax, read_as(Explanation, "explain-paper-12l"))
    return figure


def by_step() -> Figure:
    figure, (full, gap) = _panels(2, 4)
    keys = [key for key in long_run.measurements(long_run.RECORD)[0] if key.startswith("icl_ranks_")]
    for key, colour in zip(keys, seaborn.color_palette("viridis", len(keys)), strict=True):
        first, last = map(int, key.split("_")[2:])
        full.plot(answers := _over_steps(key, "full"), color=colour, label=band_name((first, last)))
        gap.plot(_over_steps(key, "two_choice") - answers, color=colour)
    full.set(
        title="How often it answers with the right label", ylabel="full-output accuracy", xlabel=_STEPS, ylim=(0, 1)
    )
    gap.set(title="The selection failure", ylabel="two-choice less full-output accuracy", xlabel=_STEPS, ylim=(0, 1))
    figure.legend(loc="outside right center", title="label rank", frameon=False)
    return figure


def trial() -> Figure:
    figure, axes = _panels(2, 3.9, sharey=True, width_ratios=(3, 2))
    found = read_as(Trial, "trial-paper-12l").arms
    for ax, arms, title in zip(axes, (RARE_ARMS, COMMON_ARMS), ("Rare labels", "The commonest labels"), strict=True):
        for when, shift, colour in (("before", -0.18, "0.75"), ("after", 0.18, FULL_OUTPUT)):
            seeds = np.array([[getattr(change, when).full.value for change in found[arm]] for arm in arms])
            places = np.arange(len(arms)) + shift
            ax.bar(places, seeds.mean(axis=1), 0.34, color=colour, label=f"{when} the extra episodes")
            ax.plot(places, seeds, "k.")
        ax.set_xticks(
            range(len(arms)), [arm + "\n(control)" * (place == len(arms) - 1) for place, arm in enumerate(arms)]
        )
        ax.set(title=title, ylim=(0, 1))
    axes[0].set_ylabel("full-output accuracy; a dot is a seed")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def memory() -> Figure:
    figure, (recall, choice) = _panels(2, 4.8, sharey=True)
    study = read_as(Study, "study-paper-12l")
    kinds = {"label_only": "is in the context, on other images", "iwl": "is not in the context"}
    for (kind, name), colour in zip(kinds.items(), ("C4", "0.5"), strict=True):
        _with_bars(recall, [each[kind] for each in study.recall.values()], color=colour, label=f"its label {name}")
    recall.set(title="Recalling a training class, with nothing to match", ylabel="accuracy", xlabel="class rank")
    choices = study.choices.values()
    _with_bars(choice, [each.without_preference for each in choices], color="C9", label="without its preference")
    _with_bars(choice, [each.two_choice for each in choices], color=TWO_CHOICE, label="as it is")
    choice.set(title="Two-choice ICL on new classes", xlabel="label rank", ylim=(-0.03, 1.03))
    for ax in (recall, choice):
        ax.set_xticks(range(len(study.choices)), study.choices, rotation=35, ha="right", rotation_mode="anchor")
        ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=8.5)
    return figure


def circuit() -> Figure:
    figure, (stream, forming) = _panels(2)
    found = read_result("patch-paper-12l-stream")["result"]
    at_the_query = zip(*(np.array(found[part])[1:, -1] for part in ("values", "low", "high")), strict=True)
    _with_bars(stream, [Estimate(*each) for each in at_the_query], color="k")
    stream.set(title="How much of the answer has reached the query", xlabel="after layer", xticks=range(11))
    stream.set_ylabel("share of the logit difference")
    forming.plot(_over_steps("induction", "score"), color="C2", label="best induction head")
    forming.plot(_over_steps("previous_token", "score"), color="C3", label="previous-token head")
    forming.set(title="When the heads formed", ylabel="score of the attention pattern", xlabel=_STEPS)
    forming.legend(frameon=False, loc="lower right")
    return figure


def forecasts() -> Figure:
    figure, axes = _panels(2, sharey=True)
    for ax, name in zip(axes, ("paper-28", "paper-12l"), strict=True):
        draw_forecast(ax, check := read_as(ForecastCheck, f"forecast-{name}"))
        ax.set_title(f"omniglot-{name}: correlation {check.forecast_spearman}", size=11)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def cure() -> Figure:
    figure, axes = _panels(2, 4.8, sharey=True)
    for ax, name, title in zip(axes, ("2l", "tied"), ("omniglot-zipf-2l", "omniglot-tied, with the cure"), strict=True):
        draw_accuracy(ax, read_as(Explanation, f"explain-{name}"))
        ax.set_title(title)
    axes[1].get_legend().remove()
    return figure


if __name__ == "__main__":
    for draw in (failure, by_step, trial, memory, circuit, forecasts, cure):
        seaborn.despine(figure := draw())
        figure.savefig(ROOT / "study" / "figures" / f"findings-{draw.__name__.replace('_', '-')}.png", dpi=90)
