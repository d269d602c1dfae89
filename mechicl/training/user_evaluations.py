"""A user's own evaluations, for each row of metrics."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from mechicl.errors import MechiclError
from mechicl.model.architecture import prefixed
from mechicl.model.hooked import HookedModel
from mechicl.runs.images import StoredImages
from mechicl.runs.loading import assemble
from mechicl.training.function_clamps import FunctionClamps
from mechicl.training.logs import Row
from mechicl.training.monitor import is_built_in
from mechicl.training.trainer import Trainer

Evaluations = Mapping[str, Callable[[HookedModel], Any]]


def clamped(model: HookedModel, clamps: FunctionClamps) -> HookedModel:
    for name, clamp in clamps:
        model.add_clamp(name, clamp)
    return model


def evaluate(evaluations: Evaluations, clamps: FunctionClamps, trainer: Trainer, images: StoredImages) -> Row:
    """Each function gets a model of its own, so that what it edits reaches neither training nor the others."""
    weights = prefixed("encoder.", images.encoder) | trainer.network.weights()
    row = Row()
    for name, evaluation in evaluations.items():
        model = assemble(weights, trainer.config, images, f"step {trainer.step}").to(trainer.device)
        model.steps_trained = trainer.steps_before + trainer.step
        # This puts the mode back, should the function turn gradients off for good.
        with torch.enable_grad():
            found = evaluation(clamped(model, clamps))
        row |= named_numbers(name, found, taken=row)
    return row


def named_numbers(name: str, found: Any, taken: Collection[str]) -> Row:
    """What a function gave: one number, or a dictionary of them, which become ``NAME_KEY``."""
    values = {f"{name}_{key}": each for key, each in found.items()} if isinstance(found, Mapping) else {name: found}
    for key in values:
        if is_built_in(key) or key in taken:
            raise MechiclError(f"A row of metrics has {key!r} already: give your evaluation another name.")
    return {key: _number(key, value) for key, value in values.items()}


def _number(name: str, value: Any) -> float | None:
    """JSON has no NaN, so what is not finite is stored as null."""
    try:
        number = float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MechiclError(f"The evaluation {name} gave {value!r:.60}: return one number, or a dictionary.") from error
    return number if math.isfinite(number) else None
