"""What to measure at the last position."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.checks import Model, check_choice, checked_answers
from probes.moments import at_least_float32
from probes.result import Result

QUANTITIES = {
    "logit_diff": "logit difference",
    "log_prob": "log-probability",
    "kl": "KL divergence",
    "two_choice": "two-choice accuracy",
    "accuracy": "full-output accuracy",
    "accuracy_any": "full-output accuracy",
}
_PAIRED = ("logit_diff", "two_choice")


@dataclass(frozen=True)
class Metric:
    """A metric tied to a batch. KL is ``KL(clean || this run)``, so it needs ``against`` before use."""

    name: str
    answers: Int[Tensor, "episode answer"]
    clean_log_probs: Float[Tensor, "episode output"] | None = None

    @classmethod
    def checked(cls, name: str, model: Model, answers: Any, episodes: int) -> "Metric":
        check_choice("metric", name, QUANTITIES)
        return cls(name, checked_answers(model, answers, episodes, pair=name in _PAIRED, many=name == "accuracy_any"))

    @property
    def quantity(self) -> str:
        return QUANTITIES[self.name]

    @property
    def paired(self) -> bool:
        """Whether the two answers' logits are all that it reads."""
        return self.name in _PAIRED

    def __getitem__(self, rows: slice) -> "Metric":
        return Metric(self.name, self.answers[rows])

    def against(self, clean_logits: Float[Tensor, "episode output"]) -> "Metric":
        if self.name != "kl":
            return self
        return replace(self, clean_log_probs=at_least_float32(clean_logits).log_softmax(dim=-1))

    def bounded(self, result: Result) -> Result:
        """Keeps raw intervals within what the metric can be. An accuracy's also covers Wilson's interval."""
        if result.quantity != self.quantity or self.name == "logit_diff":
            return result
        if self.name == "kl":
            return replace(result, low=result.low.clamp(min=0).minimum(result.values))
        if self.name == "log_prob":
            return replace(result, high=result.high.clamp(max=0))
        share, weight = result.values, 1.96**2 / result.episodes
        centre = (share + weight / 2) / (1 + weight)
        margin = (weight * share * (1 - share) + weight**2 / 4).clamp(min=0).sqrt() / (1 + weight)
        low, high = result.low.minimum(centre - margin), result.high.maximum(centre + margin)
        return replace(result, low=low.clamp(min=0), high=high.clamp(max=1))

    def of_difference(self, difference: Float[Tensor, "*cell episode"]) -> Float[Tensor, "*cell episode"]:
        return difference if self.name == "logit_diff" else (difference > 0).to(difference.dtype)

    def __call__(self, logits: Float[Tensor, "*cell episode output"]) -> Float[Tensor, "*cell episode"]:
        answers, logits = self.answers.expand(*logits.shape[:-1], -1), at_least_float32(logits)
        if self.paired:
            right, wrong = logits.gather(-1, answers).unbind(-1)
            return self.of_difference(right - wrong)
        if self.name.startswith("accuracy"):
            right = answers if self.name == "accuracy_any" else answers[..., :1]
            return (logits.argmax(dim=-1, keepdim=True) == right).any(dim=-1).to(logits.dtype)
        log_probs = logits.log_softmax(dim=-1)
        if self.name == "log_prob":
            return log_probs.gather(-1, answers[..., :1])[..., 0]
        assert self.clean_log_probs is not None
        return torch.linalg.vecdot(self.clean_log_probs - log_probs, self.clean_log_probs.exp())
