"""The one type that probes return. Its tables and plots import their libraries late, which keeps start-up short."""

import json
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, final

import torch
from jaxtyping import Float
from torch import Tensor

from probes.core.checks import ProbeError, check_choice
from probes.core.saving import FORMAT, Origin, save

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes as PlotAxes
    from matplotlib.figure import Figure

Axes = dict[str, list[Any]]
"""Each dimension's name, in order, and the labels along it."""

_SUFFIXES = (".png", ".svg", ".pdf")
_METADATA = {"svg": {"Date": None}}


@final
@dataclass(frozen=True, eq=False)
class Result:
    """What a probe returns: means over episodes, along named axes, with their 95% intervals.

    Attributes:
        quantity: What was measured.
        axes: Each dimension's name, in order, and the labels along it.
        values: The means. One is NaN where its cell does not exist, such as a path from a later layer to an earlier
            one.
        low: The intervals' lower ends. They are NaN with one episode, or with none, as for a probe of weights.
        high: Their upper ends.
        episodes: The number of episodes.
        baselines: The numbers to read the values against.
        per_episode: After ``keep_episodes=True``, each episode's values, in the order given.
        origin: The ``model``'s name, a task's ``seed``, and the ``generator_seed`` of a generator that was given.

    Examples:
        >>> result = probes.patch_activations(model, *pairs.arguments, "z")
        >>> list(result.select(layer=1).to_frame())
        ['head', 'value', 'low', 'high']
    """

    quantity: str
    axes: Axes
    values: Float[Tensor, "*cell"]
    low: Float[Tensor, "*cell"]
    high: Float[Tensor, "*cell"]
    episodes: int
    baselines: dict[str, Float[Tensor, ""]] = field(default_factory=dict)
    per_episode: Float[Tensor, "episode *cell"] | None = None
    origin: Origin = field(default_factory=dict)

    @classmethod
    def exact(cls, quantity: str, axes: Axes, values: Tensor, episodes: int = 0, **baselines: Tensor) -> "Result":
        """For values that are not means, and so have no interval."""
        unknown = torch.full_like(values, torch.nan)
        return cls(quantity, axes, values, unknown, unknown, episodes, baselines)

    def select(self, **labels: Any) -> "Result":
        """Fixes axes at the given labels and drops them: ``result.select(layer=3)``."""
        for name, label in labels.items():
            check_choice("axis", name, self.axes)
            if label not in self.axes[name]:
                raise ProbeError(f"Axis {name!r} has no {label!r}: use one of {', '.join(map(str, self.axes[name]))}.")
        at = tuple(along.index(labels[name]) if name in labels else slice(None) for name, along in self.axes.items())
        axes = {name: along for name, along in self.axes.items() if name not in labels}
        each = None if self.per_episode is None else self.per_episode[:, *at]
        return replace(self, axes=axes, values=self.values[at], low=self.low[at], high=self.high[at], per_episode=each)

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each cell that exists: a column for each axis, then ``value``, ``low`` and ``high``."""
        import pandas

        parts = {"value": self.values, "low": self.low, "high": self.high}
        frame = pandas.DataFrame({name: part.flatten().cpu().numpy() for name, part in parts.items()})
        if self.axes:
            frame = frame.set_index(pandas.MultiIndex.from_product(self.axes.values(), names=self.axes)).reset_index()
        return frame.dropna(subset="value").reset_index(drop=True)

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values, with ``None`` for NaN."""
        parts = {name: getattr(self, name) for name in ("values", "low", "high", "per_episode")}
        return {
            "format": FORMAT,
            "quantity": self.quantity,
            "episodes": self.episodes,
            "axes": self.axes,
            "baselines": {name: _plain(value.item()) for name, value in self.baselines.items()},
        } | {name: _plain(part.tolist()) for name, part in parts.items() if part is not None}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, which `load` reads."""
        save(path, "result", self.origin, self.to_dict() | {"float64": self.values.dtype == torch.float64})

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A seaborn figure, saved to ``path`` if given, which may end in .png, .svg or .pdf."""
        from probes.core.plots import plot_result

        figure = plot_result(self)
        if path is not None:
            save_figure(figure, path)
        return figure

    def draw(self, ax: "PlotAxes", limit: float | None = None) -> None:
        """Draws into a figure of your own. A heatmap with a ``limit`` spans that much either way, and has no key."""
        from probes.core.plots import draw_result

        draw_result(ax, self, limit)


def save_figure(figure: "Figure", path: str | os.PathLike[str], dpi: int = 110) -> None:
    """Saves a Matplotlib figure, whole or not at all. A PDF gets TrueType fonts.

    Args:
        figure: Any figure.
        path: A name that ends in .png, .svg or .pdf. Its folder is made if need be.
        dpi: Pixels an inch, for a PNG.

    Examples:
        >>> probes.save_figure(probes.logit_lens(model, episodes.tokens, episodes.answers).plot(), "figures/lens.pdf")
    """
    from matplotlib import rc_context

    path = Path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise ProbeError(f"Cannot save a figure as {path.name}: end its name in {', '.join(_SUFFIXES)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path, kind = path.resolve(), path.suffix.lower()[1:]
    # Whatever stops this, the file holds its old figure or the new one. Conferences refuse the default, Type 3 fonts.
    with TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch, rc_context({"pdf.fonttype": 42}):
        figure.savefig(whole := Path(scratch, path.name), format=kind, dpi=dpi, metadata=_METADATA.get(kind))
        whole.replace(path)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if math.isfinite(value) else None
