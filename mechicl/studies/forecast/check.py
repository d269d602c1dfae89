"""The forecast, set against the measured accuracy of single labels and against a curve that knows only their rank."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.stats import rankdata
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.progress import progress
from mechicl.seeds import stream
from mechicl.studies.forecast.accuracy import forecast
from mechicl.studies.forecast.fidelity import missed_gain
from mechicl.studies.shared.bands import BATCH
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.reference import Reference
from probes import exact

_DEGREE, _RESAMPLES = 4, 1000
LEAST_LABELS = 8


@dataclass(frozen=True)
class ForecastCheck:
    """What `check_forecast` returns.

    Its correlations are Spearman's, with intervals that resample the labels. They are None where the measurements or
    the forecasts are all alike.

    Attributes:
        episodes: Episodes that each label was measured on.
        ranks: The labels' ranks.
        forecast: Each one's forecast accuracy.
        measured: Each one's measured accuracy.
        by_rank: The baseline: a quartic in log rank. It is fitted to these very measurements, which flatters it.
        correlation: An older name of `forecast_spearman`.
        rank_correlation: An older name of `baseline_spearman`.
        advantage: The forecast's correlation less the baseline's.
        error: An older name of `forecast_error`.
        rank_error: An older name of `baseline_error`.
        missed_gain: None where the forecast's approximation holds. Else how many times more a label moves the query's
            stream than it expects.

    Examples:
        >>> mechicl.check_forecast(model, labels=8, episodes=16).ranks[::7]
        [1, 12800]
    """

    episodes: int
    ranks: list[int]
    forecast: list[float]
    measured: list[float]
    by_rank: list[float]
    correlation: Estimate | None
    rank_correlation: Estimate | None
    advantage: Estimate | None
    error: float
    rank_error: float
    missed_gain: float | None = None

    @property
    def forecast_spearman(self) -> Estimate | None:
        """The rank correlation of the forecast with the measurements."""
        return self.correlation

    @property
    def baseline_spearman(self) -> Estimate | None:
        """The rank correlation of the baseline, the curve ``by_rank``, with the measurements."""
        return self.rank_correlation

    @property
    def forecast_error(self) -> float:
        """The forecast's mean absolute error."""
        return self.error

    @property
    def baseline_error(self) -> float:
        """The baseline's mean absolute error."""
        return self.rank_error


def check_forecast(model: HookedModel, labels: int = 64, episodes: int = 256, seed: int = 0) -> ForecastCheck:
    """Sets the forecast of `forecast_selection` beside the measured full-output accuracy of single labels.

    Args:
        model: A model from `load` or `train_model`.
        labels: How many labels to measure, spread evenly in log rank.
        episodes: Episodes to measure each on.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next.

    Returns:
        A `ForecastCheck`.

    Examples:
        >>> mechicl.check_forecast(model, labels=8, episodes=16).forecast_error < 0.2
        True
    """
    return compare_forecast(Reference(model, seed), labels, episodes)


@exact
def compare_forecast(reference: Reference, count: int, episodes: int) -> ForecastCheck:
    trained = reference.layout.trained_labels
    if not isinstance(count, int) or count < LEAST_LABELS:
        raise MechiclError(f"A forecast cannot be checked on {count!r} labels: give {LEAST_LABELS} or more.")
    # Where the steps in log rank are less than one, the ranks follow each other.
    places = np.arange(min(count, trained))
    ranks = np.maximum(np.geomspace(1, trained, len(places)).round().astype(int), places + 1)
    labels = torch.tensor(trained - ranks, device=reference.model.cfg.device)
    predicted = forecast(reference, labels).cpu().double().numpy()
    measured = measure_labels(reference, labels, episodes).cpu().double().numpy()
    by_rank = np.polynomial.Polynomial.fit(np.log(ranks), measured, min(_DEGREE, len(ranks) - 1))(np.log(ranks))
    drawn = torch.randint(len(ranks), (_RESAMPLES, len(ranks)), generator=stream(reference.seed, "labels")).numpy()
    ours, theirs = (_spearman(guess, measured, np.vstack([places, drawn])) for guess in (predicted, by_rank))
    return ForecastCheck(
        *(episodes, ranks.tolist(), predicted.tolist(), measured.tolist(), by_rank.tolist()),
        *(_estimate(ours), _estimate(theirs), _estimate(ours - theirs)),
        *(float(np.abs(predicted - measured).mean()), float(np.abs(by_rank - measured).mean())),
        missed_gain(reference),
    )


def measure_labels(reference: Reference, labels: Int[Tensor, " label"], n: int) -> Float[Tensor, " label"]:
    """Each label's full-output accuracy as the right one, on the same images, beside other labels of middle rank."""
    model, seed, found = reference.model, reference.seed + 1, []
    batch = sample_episodes(model, "icl", n, seed=seed, label_ranks=reference.band.ranks)
    first, second = batch.answers.T
    with progress("Measuring single labels", len(labels)) as advance:
        for label in labels:
            episodes = batch.relabelled(torch.stack([label.expand(n), second.where(second != label, first)], dim=1))
            answers = [model.query_logits(tokens).argmax(dim=1) for tokens in episodes.tokens.split(BATCH)]
            found.append((torch.cat(answers) == label).float().mean())
            advance(1)
    return torch.stack(found)


def _spearman(first: np.ndarray, second: np.ndarray, samples: np.ndarray) -> np.ndarray:
    x, y = (rankdata(values[samples], axis=1) - (len(values) + 1) / 2 for values in (first, second))
    with np.errstate(invalid="ignore"):
        return (x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))


def _estimate(values: np.ndarray) -> Estimate | None:
    """The first value is the sample's own."""
    return None if np.isnan(values[0]) else Estimate(float(values[0]), *np.nanquantile(values, [0.025, 0.975]).tolist())
