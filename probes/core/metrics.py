"""What to measure, and where: at the last position, or as a mean over some positions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, checked_answers, describe, device_of, holds, is_integer
from probes.core.intervals import wilson_interval
from probes.core.moments import at_least_float32
from probes.core.prompts import Batch, Prompts
from probes.core.result import Result
from probes.core.task_layout import moved

QUANTITIES = {
    "logit_diff": "logit difference",
    "margin": "margin over the strongest rival",
    "log_prob": "log-probability",
    "kl": "KL divergence",
    "two_choice": "two-choice accuracy",
    "accuracy": "full-output accuracy",
    "accuracy_any": "full-output accuracy",
}
_PAIRED = ("logit_diff", "two_choice")
_SHARES = ("two_choice", "accuracy", "accuracy_any")

Function = Callable[[Tensor, Tensor], Tensor]
"""From the logits ``[episode, output]`` and the same rows of the answers, to a value for each episode."""


def _check_arguments(function: Function) -> None:
    try:
        inspect.signature(function).bind("logits", "answers")
    except TypeError as error:
        raise ProbeError(f"A metric must be a function of (logits, answers): {error}.") from error
    except ValueError:
        # Built-in functions do not tell their arguments.
        return


def _require_finite(values: Tensor, quantity: str) -> None:
    if not holds(values.isfinite()):
        raise ProbeError(
            f"A {quantity} is NaN or infinite, and so has no mean: check the model's weights and hooks for NaN, and "
            "that they ban no answer with a logit of minus infinity."
        )


@dataclass(frozen=True)
class Metric:
    """A metric tied to a batch. KL is ``KL(clean || this run)``, so it needs ``against`` before use.

    It reads a row of logits for each episode, or for each true entry of ``at``, in the order of ``at.nonzero()``.
    """

    kind: str | Function
    answers: Int[Tensor, "episode ..."]
    clean_log_probs: Float[Tensor, "row output"] | None = None
    at: Bool[Tensor, "episode position"] | None = None

    @classmethod
    def over(cls, prompts: Prompts, kind: Any, answers: Any, at: Any, smooth: bool = False) -> "Metric":
        """For a probe that can score a task's answers whole."""
        model = prompts.model
        if not (layout := prompts.layout):
            return cls.checked(kind, model, answers, len(prompts), smooth, prompts.measured(at))
        if kind == "accuracy_any":
            raise ProbeError("A task has one right answer for each prompt: give metric='accuracy'.")
        if callable(kind):
            layout.require_one_token("A metric of your own")
        single = cls.checked(kind, model, answers, len(prompts), smooth)
        scored = (layout.targets >= 0).any(dim=2)
        if layout.whole:
            return WholeAnswers(kind, layout.targets, at=scored)
        last = layout.real.sum(dim=1, keepdim=True) - 1
        if holds(layout.partners[:, 0].gather(1, last) == last):
            return single
        return replace(single, answers=single.answers[:, None].expand(-1, prompts.width, -1), at=scored)

    @classmethod
    def checked(
        cls, kind: Any, model: Model, answers: Any, episodes: int, smooth: bool = False, at: Tensor | None = None
    ) -> "Metric":
        """``smooth`` is for probes that take its gradient. Answers outside ``at`` are never read."""
        if at is not None:
            if not (is_integer(answers) and answers.shape[:2] == at.shape):
                raise ProbeError(
                    f"With at=, each position has its own answers: give integers of shape {list(at.shape)}, or "
                    f"{[*at.shape, 2]} for a right and a wrong output, not {describe(answers)}."
                )
            if kind in _PAIRED and answers.shape[2:] != (2,):
                raise ProbeError(
                    f"{kind} needs a right and a wrong output at each position, in answers of shape {[*at.shape, 2]}. "
                    "For the right ones alone, give metric='log_prob'."
                )
            rows = cls.checked(kind, model, answers.to(at.device)[at], int(at.sum()), smooth).answers
            return cls(kind, rows.new_zeros(*at.shape, *rows.shape[1:]).index_put((at,), rows), at=at)
        if callable(kind):
            _check_arguments(kind)
            if not (is_integer(answers) and answers.shape[:1] == (episodes,)):
                raise ProbeError(f"Answers must be an integer tensor with {episodes} rows, not {describe(answers)}.")
            return cls(kind, answers.to(device_of(model), torch.long))
        if kind not in tuple(QUANTITIES):
            raise ProbeError(f"There is no metric {kind!r}: use one of {', '.join(QUANTITIES)}, or f(logits, answers).")
        if smooth and kind in _SHARES:
            raise ProbeError(f"This probe takes gradients, and {kind} has none: use logit_diff or margin.")
        return cls(kind, checked_answers(model, answers, episodes, pair=kind in _PAIRED, many=kind == "accuracy_any"))

    @property
    def quantity(self) -> str:
        return QUANTITIES[self.kind] if isinstance(self.kind, str) else getattr(self.kind, "__name__", "metric")

    @property
    def paired(self) -> bool:
        """Whether the two answers' logits are all that it reads."""
        return self.kind in _PAIRED

    @cached_property
    def targets(self) -> Int[Tensor, "row ..."]:
        """The answers of each row of logits."""
        return self.answers if self.at is None else self.answers[self.at]

    @cached_property
    def reach(self) -> int:
        """The number of positions from the first that is measured to the end."""
        return 1 if self.at is None else self.at.shape[1] - int(self.at.any(dim=0).int().argmax())

    def __getitem__(self, rows: slice | Tensor) -> "Metric":
        return type(self)(self.kind, self.answers[rows], at=None if self.at is None else self.at[rows])

    def of(self, batch: Batch) -> "Metric":
        return self[batch.rows] if self.at is None else Metric(self.kind, batch.of(self.answers), at=batch.of(self.at))

    def moved(self, partners: Int[Tensor, "episode position"]) -> "Metric":
        """For other prompts, whose positions have these ``partners`` among its own."""
        if self.at is None:
            return self
        return replace(self, answers=moved(self.answers, partners, -1), at=moved(self.at, partners, False))

    def against(self, clean_logits: Float[Tensor, "row output"]) -> "Metric":
        if self.kind != "kl":
            return self
        return replace(self, clean_log_probs=at_least_float32(clean_logits).log_softmax(dim=-1))

    def bounded(self, result: Result) -> Result:
        """Keeps raw intervals within what the metric can be. An accuracy's also covers Wilson's interval."""
        if result.quantity != self.quantity or self.kind not in ("kl", "log_prob", *_SHARES):
            return result
        if self.kind == "kl":
            return replace(result, low=result.low.clamp(min=0).minimum(result.values))
        if self.kind == "log_prob":
            return replace(result, high=result.high.clamp(max=0))
        low, high = wilson_interval(result.values, result.episodes)
        return replace(result, low=result.low.minimum(low).clamp(min=0), high=result.high.maximum(high).clamp(max=1))

    def of_difference(self, difference: Float[Tensor, "*cell row"]) -> Float[Tensor, "*cell episode"]:
        _require_finite(difference, "logit difference")
        return self.pooled(difference if self.kind == "logit_diff" else (difference > 0).to(difference.dtype))

    def __call__(self, logits: Float[Tensor, "row output"]) -> Float[Tensor, " episode"]:
        logits = at_least_float32(logits)
        if self.paired:
            right, wrong = logits.gather(-1, self.targets).unbind(-1)
            return self.of_difference(right - wrong)
        _require_finite(logits.detach().amax(dim=-1), "largest logit")
        values = self._of_rows(logits)
        _require_finite(values, self.quantity)
        return self.pooled(values)

    def pooled(self, values: Float[Tensor, "*cell row"]) -> Float[Tensor, "*cell episode"]:
        if self.at is None:
            return values
        totals = values.new_zeros(*values.shape[:-1], len(self.at)).index_add(-1, self.at.nonzero()[:, 0], values)
        return totals / self.at.sum(dim=1)

    def _of_rows(self, logits: Float[Tensor, "row output"]) -> Float[Tensor, " row"]:
        answers = self.targets
        if callable(self.kind):
            return self._of_function(self.kind, logits)
        if self.kind == "margin":
            return logits.gather(-1, answers[:, :1])[:, 0] - logits.scatter(-1, answers[:, :1], -torch.inf).amax(-1)
        if self.kind in _SHARES:
            right = answers if self.kind == "accuracy_any" else answers[:, :1]
            return (logits.argmax(dim=-1, keepdim=True) == right).any(dim=-1).to(logits.dtype)
        if self.kind == "log_prob":
            return logits.log_softmax(dim=-1).gather(-1, answers[:, :1])[:, 0]
        assert self.clean_log_probs is not None
        clean_probs, impossible = self._clean_probs
        log_ratio = self.clean_log_probs - logits.log_softmax(dim=-1)
        return torch.linalg.vecdot(
            log_ratio if impossible is None else log_ratio.masked_fill(impossible, 0), clean_probs
        )

    @cached_property
    def _clean_probs(self) -> tuple[Float[Tensor, "row output"], Bool[Tensor, "row output"] | None]:
        """With the outputs that the clean run rules out, if there are any. Those add nothing to the divergence."""
        assert self.clean_log_probs is not None
        possible = self.clean_log_probs != -torch.inf
        return self.clean_log_probs.exp(), None if holds(possible) else ~possible

    def _of_function(self, function: Function, logits: Float[Tensor, "row output"]) -> Float[Tensor, " row"]:
        """The function gets copies, so it may write into them."""
        values = function(logits.clone(), self.targets.clone())
        name = f"The metric {self.quantity}"
        if not isinstance(values, Tensor) or values.shape != (len(logits),):
            raise ProbeError(
                f"{name} gave {describe(values)} for logits of shape {list(logits.shape)}: return a tensor with one "
                "value for each episode, and leave the mean to the probe."
            )
        if logits.requires_grad and not values.requires_grad:
            raise ProbeError(f"{name} has no gradient, which this probe needs: use one that is smooth in the logits.")
        if not holds(values.isfinite()):
            raise ProbeError(f"{name} gave NaN or infinity, which has no mean: make it finite for all logits.")
        return values.to(logits)


@dataclass(frozen=True)
class WholeAnswers(Metric):
    """For answers of several tokens, which are fed to the model one by one. Where none is to follow, there is a -1.

    Log-probabilities and KL divergences add up along an answer. The margin and the accuracy are its worst token's.
    """

    forked: bool = False

    @property
    def quantity(self) -> str:
        return "log-probability difference" if self.kind == "logit_diff" else super().quantity

    @property
    def paired(self) -> bool:
        return False

    def of(self, batch: Batch) -> Metric:
        answers = batch.of(self.answers).clone()
        if batch.forked:
            answers[0::2, :, 1] = -1
            answers[1::2, :, 0] = -1
        return WholeAnswers(self.kind, answers, at=(answers >= 0).any(dim=2), forked=batch.forked)

    def __call__(self, logits: Float[Tensor, "row output"]) -> Float[Tensor, " episode"]:
        logits = at_least_float32(logits)
        scored = self.targets >= 0
        if self.kind in ("margin", "accuracy"):
            _require_finite(logits.detach().amax(dim=-1), "largest logit")
            return self.pooled(self._of_rows(logits))
        if self.kind == "kl":
            rows = self._of_rows(logits).where(scored[:, 0], 0)
        else:
            log_probs = logits.log_softmax(dim=-1).gather(-1, self.targets.clamp(min=0)).where(scored, 0)
            rows = log_probs[:, 0] if self.kind == "log_prob" else log_probs[:, 0] - log_probs[:, 1]
        _require_finite(rows, self.quantity)
        totals = self._by_episode(rows, 0).sum(dim=1)
        return (totals > 0).to(totals) if self.kind == "two_choice" else totals

    def pooled(self, values: Float[Tensor, "*cell row"]) -> Float[Tensor, "*cell episode"]:
        return self._by_episode(values.where(self.targets[:, 0] >= 0, torch.inf), torch.inf).amin(dim=1)

    def _by_episode(self, rows: Float[Tensor, " row"], elsewhere: float | int) -> Float[Tensor, "episode token"]:
        """Each row of a forked episode gets the values of both."""
        assert self.at is not None
        grid = rows.new_full(self.at.shape, elsewhere).index_put((self.at,), rows)
        return grid.view(len(grid) // 2, -1).repeat_interleave(2, dim=0) if self.forked else grid
