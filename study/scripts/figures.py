"""Draw the figures of study/README.md, one for each claim, from the stored results."""

from typing import Any

import pandas as pd
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechicl.studies.shared.colours import FULL_OUTPUT, TWO_CHOICE
from mechicl.task.layout import band_name
from study.scripts.results import ROOT, frame
from study.scripts.tables import LABELS

_STEPS = "training steps, thousands"


def _panels(count: int, height: float = 4.0, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.2 * count, height), layout="constrained")
    return figure, figure.subplots(1, count, **options)


def _points(ax: Axes, rows: pd.DataFrame, key: str, **style: Any) -> None:
    errors = (rows.value - rows.low, rows.high - rows.value)
    ax.errorbar(rows[key], rows.value, errors, marker="o", markersize=4, **style)


def _by_band(ax: Axes, title: str, xlabel: str = "label rank (1 is the commonest)") -> None:
    ax.set(title=title, xlabel=xlabel, ylabel="accuracy", ylim=(-0.03, 1.03))
    for label in ax.get_xticklabels():
        label.set(rotation=35, ha="right", rotation_mode="anchor")
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=8.5)


def _accuracy(ax: Axes, model: str, title: str) -> None:
    rows = frame(f"explain-{model}.json:tables/accuracy")
    two_choice = rows[rows.measure == "two_choice"]
    full = rows[rows.measure == "full"]
    _points(ax, two_choice, "band", color=TWO_CHOICE, label="prefers it of two (two-choice)")
    _points(ax, full, "band", color=FULL_OUTPUT, label="answers with it (full output)")
    # The never-trained labels are last. They are at chance, so there is no answer to select.
    ax.fill_between(
        full.band[:-1],
        two_choice.value[:-1],
        full.value[:-1],
        color="0.88",
        linewidth=0,
        label="the gap: the selection failure",
    )
    _by_band(ax, title)


def _over_steps(measure: str) -> pd.DataFrame:
    """A column for each of the long run's evaluations that has the measure."""
    rows = frame(f"paper-12l/measurements.jsonl:{{step}}/{{evaluation}}/{measure}")
    rows["step"] /= 1000
    return rows.pivot_table("value", "step", "evaluation", sort=False)


def cure() -> Figure:
    figure, (usual, tied, deep) = _panels(3, 4.8, sharey=True)
    _accuracy(usual, "2l", "omniglot-zipf-2l")
    _accuracy(tied, "tied", "omniglot-tied, with the cure")
    _accuracy(deep, "cured", "the paper's 12 layers, with the cure")
    for ax in (tied, deep):
        ax.get_legend().remove()
    return figure


def by_step() -> Figure:
    figure, (answers, gap) = _panels(2)
    full = _over_steps("full").filter(like="icl_ranks_")
    two_choice = _over_steps("two_choice")
    for key, colour in zip(full, seaborn.color_palette("viridis", full.shape[1]), strict=True):
        first, last = map(int, str(key).split("_")[2:])
        answers.plot(full[key], color=colour, label=band_name((first, last)))
        gap.plot(two_choice[key] - full[key], color=colour)
    answers.set(title="How often it answers with the right label", ylabel="full-output accuracy")
    gap.set(title="The selection failure", ylabel="two-choice less full-output accuracy")
    for ax in (answers, gap):
        ax.set(xlabel=_STEPS, ylim=(0, 1))
    figure.legend(loc="outside right center", title="label rank", frameon=False)
    return figure


def trial() -> Figure:
    figure, axes = _panels(2, sharey=True, width_ratios=(3, 2))
    rows = frame("trial-paper-12l.json:arms/{arm}/{seed}/{when}/full").query("when in ['before', 'after']")
    for ax, kind in zip(axes, ("rare", "commonest"), strict=True):
        arms = rows[rows.arm.map(LABELS["arms"]).str.startswith(kind)]
        # The whole percentile interval runs from the lowest seed to the highest.
        seaborn.barplot(
            arms, x="arm", y="value", hue="when", palette=["0.75", FULL_OUTPUT], errorbar=("pi", 100), ax=ax
        )
        ax.set(title=f"The {kind} labels", xlabel="", ylabel="full-output accuracy, over three seeds", ylim=(0, 1))
        ax.legend(title="the extra episodes", frameon=False)
    axes[1].get_legend().remove()
    return figure


def memory() -> Figure:
    figure, (recall, choice) = _panels(2, 4.8, sharey=True)
    for ax, path, colour, label in (
        (recall, "recall/{band}/label_only", "C4", "its label is in the context, on other images"),
        (recall, "recall/{band}/iwl", "0.5", "its label is not in the context"),
        (choice, "choices/{band}/without_preference", "C9", "without its preference"),
        (choice, "choices/{band}/two_choice", TWO_CHOICE, "as it is"),
    ):
        _points(ax, frame(f"study-paper-12l.json:{path}"), "band", color=colour, label=label)
    _by_band(recall, "Recalling a training class, with nothing to match", "class rank")
    _by_band(choice, "Two-choice ICL on new classes")
    return figure


def circuit() -> Figure:
    figure, (stream, forming) = _panels(2, 3.6)
    rows = frame("patch-paper-12l-stream.json:result")
    at_the_query = rows[(rows.position == rows.position.iloc[-1]) & (rows.layer > 0)]
    _points(stream, at_the_query.assign(after=at_the_query.layer - 1), "after", color="k")
    stream.set(title="How much of the answer has reached the query", xlabel="after layer", xticks=range(11))
    stream.set_ylabel("share of the logit difference")
    scores = _over_steps("score")
    forming.plot(scores["induction"], color="C2", label="best induction head")
    forming.plot(scores["previous_token"], color="C3", label="previous-token head")
    forming.set(title="When the heads formed", ylabel="score of the attention pattern", xlabel=_STEPS)
    forming.legend(frameon=False, loc="lower right")
    return figure


def copying() -> Figure:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    models = LABELS["language-models"]
    for ax, (model, title) in zip(figure.subplots(1, len(models), sharey=True), models.items(), strict=True):
        tokens = frame(f"copying-{model}.json:sample")
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        ax.scatter(tokens.forecast, tokens.full, s=12, alpha=0.5)
        ax.set(title=title, xlabel="forecast")
    figure.axes[0].set_ylabel("measured full-output accuracy")
    return figure


if __name__ == "__main__":
    for draw in (by_step, trial, memory, circuit, cure, copying):
        drawn = draw()
        seaborn.despine(drawn)
        drawn.savefig(ROOT / "study" / "figures" / f"{draw.__name__.replace('_', '-')}.png", dpi=90)
