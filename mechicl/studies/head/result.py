"""One head's explanation, as sentences, tables and a figure."""

import math
from dataclasses import dataclass, field
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from mechicl.studies.shape import Study
from mechicl.studies.shared.heads import ROLE_THRESHOLD, STRENGTH_THRESHOLD, has_role
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.pictures import Pictures
from mechicl.studies.table import Table
from probes import Result

_KEYS = {
    "previous_class": "labels, by the class of the image before",
    "label": "labels, by the label itself",
    "image_class": "images, by their class",
}
_RANKS = {"streams": "from the streams that it sees", "embeddings": "from the embeddings alone"}


@dataclass(frozen=True)
class HeadExplanation(Study):
    """What one head reads and writes.

    Attributes:
        head: Its name.
        scores: Its score for each pattern of `head_scores`.
        strength: As in `head_strengths`, on the first 64 episodes.
        attention: Its mean pattern, with the axes query and key.
        qk: Its attention score from each class of query, less that row's mean. The keys are the labels by their
            ``previous_class``, the labels by their ``label``, and the images by their ``image_class``.
        ov: What full attention to each label writes to each label's logit, beyond what the average label does.
        ranks: For each label of the band that was shown, its own place among the logits that reading it writes, where 1
            is the highest. They come from the mean ``streams``, and to compare, from the ``embeddings`` alone.
        clamped: Whether a clamp holds its attention, whatever its QK circuit says.
        pictures: An image of each class of the maps: their ``pixels``, and whether they are ``real`` or stand-ins.

    Examples:
        >>> list(mechicl.explain_head(model, "L1H0", episodes=64).qk["previous_class"].axes)
        ['query_class', 'previous_class']
    """

    head: str
    scores: dict[str, Estimate]
    strength: Estimate
    attention: Result
    qk: dict[str, Result]
    ov: Result
    ranks: dict[str, list[float]]
    clamped: bool
    pictures: Pictures = field(repr=False)

    @property
    def roles(self) -> list[str]:
        """The patterns for which `head_roles` would list it."""
        return [name for name, score in self.scores.items() if has_role(name, score.value, self.strength.value)]

    def measurements(self) -> dict[str, object]:
        return super().measurements() | {"roles": self.roles}

    def tables(self) -> dict[str, Table]:
        scores = {(f"{pattern} score",): score for pattern, score in self.scores.items()}
        scores["strength",] = self.strength
        qk: dict[tuple[str, str], float] = {}
        for name, result in self.qk.items():
            qk[_KEYS[name], "standard deviation"] = result.values.std(correction=0).item()
            if name != "label":
                qk[_KEYS[name], "bonus for the query's class"] = _bonus(result)
        ov = {(_RANKS[name],): median(ranks) for name, ranks in self.ranks.items()}
        ov["by chance",] = (len(self.ranks["streams"]) + 1) / 2
        return {
            "scores": Table.of(
                "Its patterns, from 0 at chance to 1. Its strength is the share of the logit difference that it "
                "recovers alone when the labels change places.",
                ["measure"],
                scores,
                across=None,
            ),
            "qk": Table.of("QK circuit: how its attention score from the query varies.", ["keys", "measure"], qk),
            "ov": Table.of(
                f"OV circuit: a label's own place among the {len(self.ranks['streams']):,} logits, when it is read.",
                ["computed"],
                ov,
                across=None,
                heading="median rank",
                spec=",.1f",
            ),
        }

    def summary(self) -> list[str]:
        return [self._role(), self._reads(), self._writes()]

    def figure(self) -> Figure:
        figure = Figure(figsize=(12, 7.6), layout="constrained")
        top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
        limit = max(result.values.abs().max().item() for result in self.qk.values())
        for ax, (name, result) in zip(top.subplots(1, 3), self.qk.items(), strict=True):
            image = _draw_map(ax, result, limit)
            ax.set(xlabel=f"keys: {_KEYS[name]}", ylabel="the query's class")
            if self.pictures.real:
                self._put_pictures(ax, across=name != "label")
        top.colorbar(image, ax=top.axes, label="attention score, less its row's mean", shrink=0.8)
        top.suptitle(f"What {self.head} looks for from the query (its QK circuit)", size=11)

        pattern, ov, ranks = bottom.subplots(1, 3)
        bottom.colorbar(pattern.imshow(self.attention.values.cpu().numpy(), cmap="Reds", vmin=0), shrink=0.8)
        images = self.attention.axes["key"][:: 2 * math.ceil(len(self.attention.values) / 20)]
        pattern.set(xlabel="to position (odd ones are labels)", ylabel="from position", xticks=images, yticks=images)
        pattern.set_title("Where it looks, on average", size=11)
        bottom.colorbar(_draw_map(ov, self.ov, self.ov.values.abs().max().item()), label="logits", shrink=0.8)
        ov.set(xlabel="the logit of label", ylabel="the label that it reads")
        ov.set_title("What it writes (its OV circuit)", size=11)
        self._draw_ranks(ranks)
        return figure

    def _role(self) -> str:
        score = self.scores["induction"].value
        strength = self.strength.value
        if "induction" in self.roles:
            said = f"{self.head} is an induction head: it scores {score:.2f}, and has a strength of {strength:.3f}."
        elif score < ROLE_THRESHOLD:
            said = f"{self.head} is no induction head: it scores {score:z.2f}, and one needs {ROLE_THRESHOLD}."
        elif math.isnan(strength):
            said = f"{self.head} attends as an induction head would, but swapping the labels has no clear effect."
        else:
            said = (
                f"{self.head} attends as an induction head would, but is none: its strength is {strength:z.3f}, and "
                f"one needs {STRENGTH_THRESHOLD}."
            )
        others = [f"It has the {role} pattern." for role in self.roles if role != "induction"]
        return " ".join([said, *others])

    def _reads(self) -> str:
        pattern = self.attention.values
        said = (
            f"From the query, {pattern[-1, 1::2].sum():.0%} of its attention goes to labels, "
            f"{pattern[-1, :-1:2].sum():.0%} to the context's images and {pattern[-1, -1]:.0%} to the query itself. "
            f"From a label, {pattern.diagonal(-1)[::2].mean():.0%} goes to the image just before. Its score for a "
            f"label changes by {_bonus(self.qk['previous_class']):+z.2f} if that follows an image of the query's "
            f"class, and its score for such an image by {_bonus(self.qk['image_class']):+z.2f}."
        )
        return said + " A clamp overrides those scores." * self.clamped

    def _writes(self) -> str:
        streams, embeddings = (median(self.ranks[name]) for name in _RANKS)
        return (
            f"Full attention to a label changes that label's logit by {_bonus(self.ov):+z.2f} against the others'. "
            f"Among {len(self.ranks['streams']):,} labels, it puts the one that it reads at a median rank of "
            f"{streams:,g}. The embeddings alone would suggest {embeddings:,g}."
        )

    def _put_pictures(self, ax: Axes, across: bool) -> None:
        """In place of the classes' numbers."""
        count = len(self.pictures.pixels)
        rows = ax.inset_axes((-1 / count, 0, 1 / count, 1))
        rows.imshow(self.pictures.pixels.flatten(0, 1).numpy(), cmap="gray", vmin=0, vmax=1, aspect="auto")
        rows.set(xticks=[], yticks=[], ylabel=ax.get_ylabel())
        ax.set(yticks=[], ylabel="")
        if across:
            columns = ax.inset_axes((0, -1 / count, 1, 1 / count))
            strip = self.pictures.pixels.transpose(0, 1).flatten(1)
            columns.imshow(strip.numpy(), cmap="gray", vmin=0, vmax=1, aspect="auto")
            columns.set(xticks=[], yticks=[], xlabel=ax.get_xlabel())
            ax.set(xticks=[], xlabel="")

    def _draw_ranks(self, ax: Axes) -> None:
        count = len(self.ranks["streams"])
        for name, ranks in self.ranks.items():
            ax.step([1, *sorted(ranks), count], [0, *(n / count for n in range(1, count + 1)), 1], where="post")
            ax.lines[-1].set_label(_RANKS[name])
        ax.plot([1, count], [0, 1], color="0.6", linestyle=":", label="by chance")
        ax.set(xlabel=f"rank among {count:,} logits", ylabel="share of labels at that rank or better")
        ax.set_title("Where it puts the label that it reads", size=11)
        ax.legend(fontsize=8, loc="lower right")


def _bonus(result: Result) -> float:
    """Of a square map: the mean on its diagonal, less the mean off it."""
    size = len(result.values)
    on = result.values.trace().item()
    return on / size - (result.values.sum().item() - on) / (size * (size - 1))


def _draw_map(ax: Axes, result: Result, limit: float) -> AxesImage:
    rows, columns = result.axes.values()
    ax.set_yticks(range(len(rows)), rows, size=8)
    ax.set_xticks(range(len(columns)), columns, size=8, rotation=90)
    limit = limit or 1.0
    return ax.imshow(result.values.cpu().numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit)
