"""The forecast, set against the measured accuracy of single labels and against a curve that knows only their rank."""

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
from mechicl.studies.forecast.accuracy import forecast_selection
from mechicl.studies.forecast.result import ForecastCheck
from mechicl.studies.shared.checks import checked_count, require_studiable
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.scoring import score_episodes
from mechicl.task.layout import Ranks
from probes import exact

_DEGREE = 4
_RESAMPLES = 1000
LEAST_LABELS = 8


@exact
def check_forecast(
    model: HookedModel, labels: int = 64, episodes: int = 256, seed: int = 0, *, label_ranks: Ranks | None = None
) -> ForecastCheck:
    """Sets the forecast of `forecast_selection` beside the measured full-output accuracy of single labels.

    Args:
        model: A model from `load` or `train_model`.
        labels: How many labels to measure, spread evenly in log rank.
        episodes: Episodes to measure each on.
        seed: Whatever must be found or chosen comes from the episodes of this seed, and every figure from those of the
            next.
        label_ranks: The band that they come from, as ``(first rank, last rank)``. By default, all trained labels.

    Returns:
        A `ForecastCheck`.

    Examples:
        >>> mechicl.check_forecast(mechicl.load("runs/tiny"), labels=8, episodes=16).forecast_error < 0.2
        True
    """
    labels = checked_count("labels", labels, least=LEAST_LABELS)
    episodes = checked_count("episodes", episodes)
    require_studiable(model)
    layout = model.sampler.layout
    if isinstance(label_ranks, str):
        raise MechiclError("Labels that were never trained have no ranks to spread over: give a band of ranks.")
    band = layout.labels_at(label_ranks or (1, layout.trained_labels))
    if len(band) < 2:
        raise MechiclError("One label has no rank correlation: give a band of two ranks or more.")
    first = layout.trained_labels - band[-1]
    # Where the steps in log rank are less than one, the ranks follow each other.
    places = np.arange(min(labels, len(band)))
    ranks = np.maximum(np.geomspace(first, first + len(band) - 1, len(places)).round().astype(int), first + places)
    chosen = torch.tensor(layout.trained_labels - ranks, device=model.cfg.device)
    predicted = forecast_selection(model, seed)[chosen].cpu().double().numpy()
    measured = measure_labels(model, chosen, episodes, seed + 1).cpu().double().numpy()
    baseline = np.polynomial.Polynomial.fit(np.log(ranks), measured, min(_DEGREE, len(ranks) - 1))(np.log(ranks))
    drawn = torch.randint(len(ranks), (_RESAMPLES, len(ranks)), generator=stream(seed, "labels")).numpy()
    ours, theirs = (_spearman(guess, measured, np.vstack([places, drawn])) for guess in (predicted, baseline))
    return ForecastCheck(
        episodes=episodes,
        ranks=ranks.tolist(),
        forecast=predicted.tolist(),
        measured=measured.tolist(),
        baseline=baseline.tolist(),
        forecast_spearman=_estimate(ours),
        baseline_spearman=_estimate(theirs),
        advantage=_estimate(ours - theirs),
        forecast_error=float(np.abs(predicted - measured).mean()),
        baseline_error=float(np.abs(baseline - measured).mean()),
    )


def measure_labels(model: HookedModel, labels: Int[Tensor, " label"], n: int, seed: int) -> Float[Tensor, " label"]:
    """Each label's full-output accuracy as the right one, on the same images, beside other labels of middle rank."""
    batch = sample_episodes(model, "icl", n, seed=seed, label_ranks=model.sampler.layout.middle_ranks())
    found = []
    first, second = batch.answers.T
    with progress("Measuring single labels", len(labels)) as advance:
        for label in labels:
            episodes = batch.relabelled(torch.stack([label.expand(n), second.where(second != label, first)], dim=1))
            found.append(score_episodes(model, episodes).full.mean())
            advance(1)
    return torch.stack(found)


def _spearman(first: np.ndarray, second: np.ndarray, samples: np.ndarray) -> np.ndarray:
    x, y = (rankdata(values[samples], axis=1) - (len(values) + 1) / 2 for values in (first, second))
    with np.errstate(invalid="ignore"):
        return (x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))


def _estimate(values: np.ndarray) -> Estimate | None:
    """The first value is the sample's own."""
    return None if np.isnan(values[0]) else Estimate(float(values[0]), *np.nanquantile(values, [0.025, 0.975]).tolist())
