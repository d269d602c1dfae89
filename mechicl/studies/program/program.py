"""A fitted program, which answers episodes without the Transformer."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.studies.program import equations
from mechicl.studies.program.equations import Equations, LabelTerms, Steps, image_features
from mechicl.studies.shared.positions import first_showings
from mechicl.studies.shared.scoring import Scored

OUTSIDE = -1


def answers_of(scored: Scored) -> Int[Tensor, " episode"]:
    """The model's answers, in the form that `Program.predict` gives."""
    return scored.answer.masked_fill(scored.outside, OUTSIDE)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """What `fit_program` returns. ``print(program)`` shows its equations.

    Attributes:
        model: The model that it stands for. Of that, it runs only the embedding of images.
        equations: The weights that all labels share.
        table: A row for each label: its key, and then its numbers. `labels` has them by name.

    Examples:
        >>> program.labels.copy_strength.shape == program.table.shape[:1]
        True
    """

    model: HookedModel
    equations: Equations
    table: Float[Tensor, "label column"]

    @property
    def labels(self) -> LabelTerms:
        """By label id: ``key``, ``match_weight``, ``memory_weight``, ``salience``, ``copy_strength``, ``prior``,
        ``rivalry`` and ``crowding``."""
        return LabelTerms.of(self.table)

    def predict(self, tokens: Any) -> Int[Tensor, " episode"]:
        """For each episode, the label of its context that the model will give, or -1 for one from outside."""
        tokens = self._checked(tokens)
        answers = torch.cat([tokens[:, 1::2], torch.full_like(tokens[:, :1], OUTSIDE)], dim=1)
        return answers.gather(1, self._steps(tokens).logits.argmax(dim=2))[:, 0]

    def terms(self, tokens: Any) -> dict[str, Float[Tensor, "episode ..."]]:
        """The steps to that answer.

        ``match``, ``memory``, ``attention`` and ``logit`` are ``[episode, pair]``, and give the value for each pair's
        label, so they repeat where it does. The first two are times that label's weights for them.
        ``outside`` is ``[episode]``: the logit that the labels have to beat.
        """
        tokens = self._checked(tokens)
        steps = self._steps(tokens)
        first = first_showings(tokens[:, 1::2])
        found = {"match": steps.match, "memory": steps.memory, "attention": steps.attention, "logit": steps.logits}
        return {name: values[:, 0].gather(1, first) for name, values in found.items()} | {
            "outside": steps.logits[:, 0, -1]
        }

    def __str__(self) -> str:
        shared = (
            f"{name} = {', '.join(f'{value:.2f}' for value in weight.flatten().tolist())}"
            for name, weight in self.equations.named_parameters(recurse=False)
        )
        return "\n    ".join([f"{equations.__doc__}\nIn {self.model.cfg.model_name}:\n", *shared])

    def __repr__(self) -> str:
        return f"<the program of {self.model.cfg.model_name}: print it for its equations>"

    def _checked(self, tokens: Any) -> Int[Tensor, "episode position"]:
        tokens = self.model.to_tokens(tokens)
        cfg = self.model.cfg
        is_label = tokens < cfg.d_vocab
        if tokens.shape[1] != cfg.n_ctx or is_label[:, ::2].any() or not is_label[:, 1::2].all():
            raise MechiclError(
                f"The program takes whole episodes: give {cfg.n_ctx} tokens each, with images and labels in turn."
            )
        return tokens

    @torch.no_grad()
    def _steps(self, tokens: Int[Tensor, "episode position"]) -> Steps:
        """A label is counted at the first pair that shows it."""
        images = image_features(self.model.token_vectors(tokens[:, ::2]).to(self.table))
        context = tokens[:, 1::2].to(self.table.device)
        shows = first_showings(context)[:, :, None] == torch.arange(context.shape[1], device=context.device)
        return self.equations(images[:, :-1], images[:, -1:], shows, LabelTerms.of(self.table[context]))
