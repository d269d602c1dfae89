"""What every probe requires of its arguments."""

from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Generator, Tensor

Model = Any
"""Anything with TransformerLens's names: ``cfg``, ``blocks``, ``hook_dict``, ``run_with_hooks`` and so on."""

MOST_CONTROLS = 1000
"""Random controls of one intervention. Each costs a run of the model."""


class ProbeError(ValueError):
    """A probe refused to give a number that would be wrong. The message names the cause and the fix.

    Examples:
        >>> probes.ablate(model, episodes.tokens, episodes.answers, "L2H0")
        Traceback (most recent call last):
        probes.core.checks.ProbeError: Layer 2 is out of range: use layers 0 to 1.
    """


class Unsupported(ProbeError):
    """The model is not one that this way of running it gets right."""


def holds(condition: Bool[Tensor, "..."]) -> bool:
    """Whether it is true everywhere. The meta device has no values, so it passes every check."""
    return condition.is_meta or bool(condition.all())


def largest(x: Tensor) -> Tensor:
    """The size of the largest finite entry. A logit of minus infinity is how a token is banned."""
    return x.abs().nan_to_num(nan=0, posinf=0).amax()


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether they differ by at most this share of the largest expected entry, or of 1 if that is more."""
    return holds((found == expected) | ((found - expected).abs() <= tolerance * largest(expected).clamp(min=1)))


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device


def check_choice(noun: str, value: object, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise ProbeError(f"There is no {noun} {value!r}: use one of {', '.join(choices)}.")


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    if isinstance(value, Integral) and least <= int(value) and (most is None or int(value) <= most):
        return
    allowed = f", {least} or more" if most is None else f" from {least} to {most:,}"
    shown = repr(value) if value is None or isinstance(value, Real | str) else describe(value)
    raise ProbeError(f"{name}={shown} is out of range: give a whole number{allowed}.")


def checked_generator(generator: object, seed: int = 0) -> Generator:
    """The user's, or a new one with this ``seed``."""
    if generator is None:
        return Generator().manual_seed(seed)
    if not isinstance(generator, Generator):
        raise ProbeError(f"generator is {describe(generator)}: give torch.Generator().manual_seed(SEED).")
    return generator


def require_attention(model: Model) -> None:
    if not any(hasattr(block, "attn") for block in getattr(model, "blocks", [])):
        raise ProbeError(f"{type(model).__name__} has no blocks with attention: give a TransformerLens-style model.")
    if not all(hasattr(block, "attn") for block in model.blocks):
        raise ProbeError("Some layers of this model have no attention, as in a hybrid: use record and last_logits.")


def require_finite(model: Model, values: Tensor, noun: str) -> None:
    if not holds(values.isfinite()):
        check_finite(model)
        raise ProbeError(f"The model's {noun} hold NaN or infinity: mend its hooks, or call model.float().")


def check_precision(model: Model) -> None:
    if (dtype := next(model.parameters()).dtype) not in (torch.float32, torch.float64):
        raise Unsupported(f"This probe needs more precision than {dtype} has: call model.float() first.")


def check_finite(model: Model) -> None:
    for name, weight in model.named_parameters():
        if weight.numel() and not holds(torch.stack(weight.aminmax()).isfinite()):
            raise ProbeError(
                f"The weight {name} holds NaN or infinity, as after training that diverged: use an earlier checkpoint."
            )


def check_differentiable(model: Model) -> None:
    check_precision(model)
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise ProbeError("This probe takes gradients, and the model was made in inference mode: load it outside that.")


def checked_answers(
    model: Model, answers: Any, episodes: int, pair: bool = True, many: bool = False
) -> Int[Tensor, "episode answer"]:
    """``[episodes, 2]``: the right output and the wrong one. One will do without ``pair``, or any if ``many``."""
    if not pair and is_integer(answers) and answers.ndim == 1:
        answers = answers[:, None]
    shaped = is_integer(answers) and answers.ndim == 2 and len(answers) == episodes
    if not (shaped and (2 if pair else 1) <= answers.shape[1] and (many or answers.shape[1] <= 2)):
        raise ProbeError(
            f"Answers must be integers of shape [{episodes}, 2], the right output and the wrong one, "
            f"not {describe(answers)}."
        )
    answers = answers.long()
    outputs = model.W_U.shape[1]
    if not holds((answers >= 0) & (answers < outputs)):
        raise ProbeError(f"An answer is out of range: the model has outputs 0 to {outputs - 1}.")
    return answers.to(device_of(model))


def checked_indices(noun: str, indices: Any, size: int) -> list[int]:
    """All ``size`` of them for ``None``."""
    if indices is None:
        return list(range(size))
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    chosen: list[Any] = list(indices) if isinstance(indices, Iterable) else [indices]
    if any(isinstance(index, bool) for index in chosen) or (len(chosen) > 2 and all(i in (0, 1) for i in chosen)):
        raise ProbeError(f"The {noun}s {chosen!r:.60} look like a mask: give their numbers, such as [0, 1].")
    for index in chosen or [None]:
        if not isinstance(index, Integral) or not 0 <= int(index) < size:
            raise ProbeError(f"{noun.capitalize()} {index} is out of range: use {noun}s 0 to {size - 1}.")
    return list(dict.fromkeys(map(int, chosen)))


def is_integer(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return f"an object of type {type(value).__name__}"
