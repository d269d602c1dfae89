"""The paper's test in tokens: two cues, each followed several times by its label, and then one of the cues again."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Generator, Tensor

from probes.core.checks import (
    Model,
    ProbeError,
    check_count,
    check_finite,
    checked_generator,
    describe,
    device_of,
    holds,
    is_integer,
)
from probes.core.model_facts import visible_keys
from probes.core.modes import exact
from probes.core.prompts import TOKENS_PER_BATCH
from probes.core.tokens import check_model

Ids = Iterable[int] | Tensor | int

_MOST_EXAMPLES = 1000
_MOST_TOKENS = 10**8
"""In all the prompts of one call, which are drawn before any is run."""
_CUES = 1000
_WORD = re.compile("[Ġ▁][a-z]{4,}")
"""A lower-case word after a space, as the two common kinds of tokenizer spell it."""


@dataclass(frozen=True)
class CopyingPrompts:
    """``answers`` holds each prompt's right label and its other one."""

    tokens: Int[Tensor, "prompt position"]
    answers: Int[Tensor, "prompt 2"]

    @property
    def labels(self) -> Bool[Tensor, " position"]:
        to_end = torch.arange(self.tokens.shape[1], device=self.tokens.device).flip(0)
        return (to_end % 2 == 1) & (to_end < self.tokens.shape[1] - 1)

    @property
    def right(self) -> Bool[Tensor, "prompt position"]:
        """Where the right label stands."""
        return self.labels & (self.tokens == self.answers[:, :1])

    def batches(self, size: int | None = None) -> Iterator["CopyingPrompts"]:
        size = size or max(1, TOKENS_PER_BATCH * (1 if self.tokens.is_cpu else 16) // self.tokens.shape[1])
        return map(CopyingPrompts, self.tokens.split(size), self.answers.split(size))


@exact
def copying_prompts(
    model: Model, token_ids: Ids, *, examples: int = 4, cues: Ids | None = None, generator: Generator | None = None
) -> tuple[Int[Tensor, "prompt position"], Int[Tensor, "prompt 2"]]:
    """One prompt of `measure_copying` for each token, to give to any other probe.

    Args:
        model: A causal language model with TransformerLens's names, in evaluation mode.
        token_ids: Each prompt's right label.
        examples: As for `measure_copying`.
        cues: As for `measure_copying`.

    Returns:
        The tokens, ``[prompt, position]``, and the answers, ``[prompt, 2]``: the right label and the other one.

    Examples:
        >>> probes.attribute_logits(pythia, *probes.copying_prompts(pythia, range(1000, 1064)))  # doctest: +SKIP
    """
    test = CopyingTest(model, examples, cues, generator)
    prompts = test.prompts(test.checked(token_ids))
    return prompts.tokens, prompts.answers


class CopyingTest:
    """Both cues and the other label are drawn from the pool ``cues``, anew for each prompt.

    ``start`` opens every prompt. ``vocabulary`` leaves out the rows without text, which pad many models' weights.
    """

    def __init__(self, model: Model, examples: int, cues: Ids | None, generator: Generator | None) -> None:
        if hasattr(model, "embed_images"):
            raise ProbeError(
                "This model reads images and labels, and the copying probes take a language model, as from "
                "probes.load_model. For this one, use mechicl.explain_failure."
            )
        check_model(model)
        check_finite(model)
        check_count("examples", examples, most=_MOST_EXAMPLES)
        self.model = model
        self.examples = int(examples)
        self.generator = checked_generator(generator)
        tokenizer = getattr(model, "tokenizer", None)
        rows = min(len(model.W_E), model.W_U.shape[1])
        self.vocabulary = rows if tokenizer is None else min(rows, len(tokenizer))
        self.start = _own_bos(tokenizer, self.vocabulary)
        self.length = len(self.start) + 4 * self.examples + 1
        if self.length > (most := getattr(model.cfg, "n_ctx", None) or self.length):
            raise ProbeError(
                f"examples={examples} takes {self.length} positions, and this model has {most}: give fewer."
            )
        self.cues = (self._common_words(tokenizer) if cues is None else self.checked(cues, "cues")).unique()
        if len(self.cues) < 4:
            raise ProbeError("A prompt takes three tokens from the cues, none of them its label: give at least four.")
        if not holds(~visible_keys(model, self.cues[None, :4].to(device_of(model))).triu(1)):
            raise ProbeError("This model's attention runs both ways, so it predicts no next token: use a causal one.")

    def checked(self, ids: Any, name: str = "token_ids") -> Int[Tensor, " token"]:
        most = _MOST_TOKENS // self.length
        try:
            listed = list(islice(ids, most + 1)) if isinstance(ids, range | set | Iterator) else ids
            found = torch.atleast_1d(torch.as_tensor(listed))
        except (TypeError, ValueError, RuntimeError):
            found = ids
        if not is_integer(found) or found.ndim != 1 or not len(found):
            raise ProbeError(
                f"{name} must be a flat list of token ids, not {describe(found)}: model.to_single_token(' word') "
                "gives one."
            )
        found = found.cpu().long()
        if not holds(fits := (found >= 0) & (found < self.vocabulary)):
            raise ProbeError(
                f"{name} holds {int(found[~fits][0])}, and this model's tokens are 0 to {self.vocabulary - 1}."
            )
        self.check_prompts(len(found))
        return found

    def check_prompts(self, count: int) -> None:
        if count > (most := _MOST_TOKENS // self.length):
            raise ProbeError(
                f"One call can draw {most:,} prompts of {self.length} tokens, and this takes more: give fewer tokens "
                "or prompts at a time."
            )

    def draw(self, among: int, *shape: int) -> Int[Tensor, "..."]:
        return torch.randint(among, shape, generator=self.generator, device=self.generator.device).cpu()

    def prompts(self, labels: Int[Tensor, " prompt"]) -> CopyingPrompts:
        """One for each label."""
        n = len(labels)
        taken = labels[:, None]
        for _ in range(3):
            fresh = self.cues[self.draw(len(self.cues), n)]
            while (clash := (fresh[:, None] == taken).any(dim=1)).any():
                fresh[clash] = self.cues[self.draw(len(self.cues), int(clash.sum()))]
            taken = torch.cat([taken, fresh[:, None]], dim=1)
        answers, cues = taken.split(2, dim=1)
        sides = self.draw(2**31, n, 2 * self.examples).argsort(dim=1) % 2
        pairs = torch.stack([cues.gather(1, sides), answers.gather(1, sides)], dim=2).flatten(1)
        tokens = torch.cat([torch.tensor(self.start, dtype=torch.long).expand(n, -1), pairs, cues[:, :1]], dim=1)
        return CopyingPrompts(tokens.to(device_of(self.model)), answers.to(device_of(self.model)))

    def _common_words(self, tokenizer: Any) -> Int[Tensor, " cue"]:
        """A tokenizer learns its commonest words first. Without one, the first tokens stand in."""
        spellings = [] if tokenizer is None else tokenizer.convert_ids_to_tokens(list(range(self.vocabulary)))
        words = [index for index, spelling in enumerate(spellings) if _WORD.fullmatch(spelling or "")]
        ordinary = (index for index in range(self.vocabulary) if index not in self.start)
        return torch.tensor(list(islice(words if len(words) >= 4 else ordinary, _CUES)))


def _own_bos(tokenizer: Any, vocabulary: int) -> list[int]:
    """TransformerLens's loader makes the EOS token stand in for a BOS that a tokenizer lacks, or adds a new token."""
    bos = getattr(tokenizer, "bos_token_id", None)
    if bos is None or bos >= vocabulary:
        return []
    invented = bos == tokenizer.eos_token_id and tokenizer.init_kwargs.get("bos_token") is None
    return [] if invented else [bos]
