"""Repairs at inference time, and what any repair costs in IWL."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.analysis.intervals import Bootstrap, Estimate
from mechicl.analysis.scoring import score
from mechicl.episodes.batch import Episodes
from mechicl.episodes.sampler import sample_episodes
from mechicl.errors import MechiclError
from mechicl.failure.subject import BATCH, Subject
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from probes.running import last_logits, record

Logits = Float[Tensor, "n label"]
Answerer = Callable[[Tensor], list[Tensor]]
"""From tokens to the logits under each setting of a repair."""

IWL_BUDGET = 0.05
_STRENGTHS = (2.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0)
_GAINS = (1.5, 2.0, 3.0, 5.0)


def steered(subject: Subject, tokens: Int[Tensor, "n 17"], strengths: tuple[float, ...]) -> list[Logits]:
    """Adds to each label's logit the induction heads' mean attention to it, times a strength.

    The heads find the right label whatever its rank, and this is a copy that works as well for all ranks.
    """
    names = {f"blocks.{layer}.attn.hook_pattern": heads for layer, heads in subject.induction.items()}
    logits, cache = record(subject.model, tokens, names)
    attention = torch.cat([cache[name][:, heads, -1, 1::2] for name, heads in names.items()], dim=1).mean(dim=1)
    return [logits.scatter_add(1, tokens[:, 1::2], strength * attention) for strength in strengths]


def amplified(subject: Subject, tokens: Int[Tensor, "n 17"], gains: tuple[float, ...]) -> list[Logits]:
    """Multiplies the induction heads' output at the query."""

    def amplify(heads: Tensor, gain: float, z: Tensor) -> Tensor:
        z = z.clone()
        z[:, -1, heads] *= gain
        return z

    names = {f"blocks.{layer}.attn.hook_z": heads for layer, heads in subject.induction.items()}
    edits = [[(name, partial(amplify, heads, gain)) for name, heads in names.items()] for gain in gains]
    return [last_logits(subject.model, tokens, each) for each in edits]


def masked(model: HookedModel, tokens: Int[Tensor, "n 17"]) -> list[Logits]:
    """The baseline that forbids every label outside the context."""
    logits, context = model.query_logits(tokens), tokens[:, 1::2]
    return [torch.full_like(logits, -torch.inf).scatter(1, context, logits.gather(1, context))]


@dataclass(frozen=True)
class Point:
    """Full-output ICL accuracy, averaged over the bands of trained labels, and IWL on the ten commonest classes."""

    repair: str
    setting: float | str | None
    icl: Estimate
    iwl: Estimate
    by_band: dict[str, float]


@dataclass(frozen=True)
class Repairs:
    """``chosen`` is the steering strength that the other seed's episodes picked, measured like the rest."""

    points: list[Point]
    chosen: Point
    two_choice: float

    @property
    def unrepaired(self) -> Point:
        return self.points[0]

    @property
    def target(self) -> float:
        """Halfway from the unrepaired model's full-output accuracy to its two-choice accuracy."""
        return (self.unrepaired.icl.value + self.two_choice) / 2

    def meets_target(self, point: Point) -> bool:
        return point.icl.value >= self.target and point.iwl.value >= self.unrepaired.iwl.value - IWL_BUDGET


@torch.no_grad()
def measure_repairs(
    model: HookedModel, episodes: int = 512, seed: int = 0, retrained: Mapping[str, HookedModel] | None = None
) -> Repairs:
    """Full-output ICL against IWL for steering, amplifying, masking, and any models retrained on the same classes.

    Heads and the steering strength come from the episodes of ``seed``, and every figure from those of ``seed + 1``.
    """
    subject, retrained = Subject(model, seed), retrained or {}
    if not subject.induction_heads:
        raise MechiclError(
            f"{model.cfg.model_name} has no induction heads, so nothing to repair: use a checkpoint with ICL."
        )
    for name, other in retrained.items():
        if other.sampler.layout != subject.layout:
            raise MechiclError(
                f"{name} has other classes or labels than {model.cfg.model_name}: train it with the same."
            )
    measure, steer = partial(_measure, n=episodes, seed=seed + 1), partial(steered, subject, strengths=_STRENGTHS)
    with progress("Measuring the repairs", None):
        calibration = _measure(
            subject, "", (0.0, *_STRENGTHS), partial(steered, subject, strengths=(0.0, *_STRENGTHS)), episodes, seed
        )
        points = measure(subject, "none", (None,), partial(_plain, model))
        points += measure(subject, "steer", _STRENGTHS, steer)
        points += measure(subject, "amplify", _GAINS, partial(amplified, subject, gains=_GAINS))
        points += measure(subject, "mask", (None,), partial(masked, model))
        two_choice = points[-1].icl.value
        for name, other in retrained.items():
            points += measure(Subject(other, seed), "retrain", (name,), partial(_plain, other))
    # Half the budget, which leaves the other half for the difference between the two sets of episodes.
    affordable = [
        index for index, point in enumerate(calibration) if point.iwl.value >= calibration[0].iwl.value - IWL_BUDGET / 2
    ]
    return Repairs(points, points[max(affordable, key=lambda index: calibration[index].icl.value)], two_choice)


def _plain(model: HookedModel, tokens: Int[Tensor, "n 17"]) -> list[Logits]:
    return [model.query_logits(tokens)]


def _measure(
    subject: Subject, name: str, settings: tuple[float | str | None, ...], answer: Answerer, n: int, seed: int
) -> list[Point]:
    def right(episodes: Episodes, labels_per_class: int = 1) -> Tensor:
        parts = [episodes[start : start + BATCH] for start in range(0, n, BATCH)]
        hits = [
            torch.stack([score(logits, part, labels_per_class).full for logits in answer(part.tokens)])
            for part in parts
        ]
        return torch.cat(hits, dim=1).float()

    layout, batches = subject.layout, [subject.episodes(band, n, seed) for band in subject.bands]
    common = sample_episodes(subject.model, "iwl", n, seed=seed, class_ranks=(1, min(10, layout.trained)))
    in_context, in_weights = (
        torch.stack([right(batch) for batch in batches], dim=1),
        right(common, layout.labels_per_class),
    )
    pooled, classes = Bootstrap(Episodes.join(batches), layout, "icl", seed), Bootstrap(common, layout, "iwl", seed)
    names = [band.name for band in subject.bands]
    return [
        Point(
            name,
            setting,
            pooled.mean(icl.flatten()),
            classes.mean(iwl),
            dict(zip(names, icl.mean(dim=1).tolist(), strict=True)),
        )
        for setting, icl, iwl in zip(settings, in_context, in_weights, strict=True)
    ]
