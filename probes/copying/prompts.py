"""The paper's test in tokens: two cues, each followed several times by its label, and then one of the cues again."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Generator, Tensor

from probes.core.checks import Model, ProbeError, check_count, check_model, describe, device_of, holds, is_integer
from probes.core.model_facts import visible_keys
from probes.core.modes import exact
from probes.core.prompts import TOKENS_PER_BATCH

Ids = Iterable[int] | Tensor | int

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
        generator: The source of randomness. By default, one of seed 0.

    Returns:
        The tokens, ``[prompt, position]``, and the answers, ``[prompt, 2]``: the right label and the other one.

    Examples:
        >>> probes.attribute_logits(pythia, *probes.copying_prompts(pythia, range(1000, 1064)))  # doctest: +SKIP
    """
    test = CopyingTest(model, examples, cues, generator)
    prompts = test.prompts(test.checked(token_ids))
    return prompts.tokens, prompts.answers


class CopyingTest:
    """Both cues and the other label are drawn from the pool ``cues``, anew for each prompt."""

    def __init__(self, model: Model, examples: int, cues: Ids | None, generator: Generator | None) -> None:
        check_model(model)
        check_count("examples", examples)
        self.model, self.examples, self.generator = model, examples, generator or Generator().manual_seed(0)
        self.size, tokenizer = min(len(model.W_E), model.W_U.shape[1]), getattr(model, "tokenizer", None)
        self.known = self.size if tokenizer is None else min(self.size, len(tokenizer))
        """Many models pad their vocabulary with tokens that have no text."""
        self._start = [] if (start := getattr(tokenizer, "bos_token_id", None)) is None else [start]
        if (length := len(self._start) + 4 * examples + 1) > (most := getattr(model.cfg, "n_ctx", None) or length):
            raise ProbeError(f"examples={examples} takes {length} positions, and this model has {most}: give fewer.")
        self.cues = (self._common_words(tokenizer) if cues is None else self.checked(cues, "cues")).unique()
        if len(self.cues) < 4:
            raise ProbeError("A prompt takes three tokens from the cues, none of them its label: give at least four.")
        if not holds(~visible_keys(model, self.cues[None, :4].to(device_of(model))).triu(1)):
            raise ProbeError("This model's attention runs both ways, so it predicts no next token: use a causal one.")

    def checked(self, ids: Any, name: str = "token_ids") -> Int[Tensor, " token"]:
        try:
            found = torch.atleast_1d(torch.as_tensor(list(ids) if isinstance(ids, range | set | Iterator) else ids))
        except (TypeError, ValueError, RuntimeError):
            found = ids
        if not is_integer(found) or found.ndim != 1 or not len(found):
            raise ProbeError(
                f"{name} must be a flat list of token ids, not {describe(found)}: model.to_single_token(' word') "
                "gives one."
            )
        if not holds(fits := ((found := found.cpu().long()) >= 0) & (found < self.size)):
            raise ProbeError(f"{name} holds {int(found[~fits][0])}, and this model's tokens are 0 to {self.size - 1}.")
        return found

    def draw(self, among: int, *shape: int) -> Int[Tensor, "..."]:
        return torch.randint(among, shape, generator=self.generator, device=self.generator.device).cpu()

    def prompts(self, labels: Int[Tensor, " prompt"]) -> CopyingPrompts:
        """One for each label."""
        n, taken = len(labels), labels[:, None]
        for _ in range(3):
            fresh = self.cues[self.draw(len(self.cues), n)]
            while (clash := (fresh[:, None] == taken).any(dim=1)).any():
                fresh[clash] = self.cues[self.draw(len(self.cues), int(clash.sum()))]
            taken = torch.cat([taken, fresh[:, None]], dim=1)
        answers, cues = taken.split(2, dim=1)
        sides = self.draw(2**31, n, 2 * self.examples).argsort(dim=1) % 2
        pairs = torch.stack([cues.gather(1, sides), answers.gather(1, sides)], dim=2).flatten(1)
        tokens = torch.cat([torch.tensor(self._start, dtype=torch.long).expand(n, -1), pairs, cues[:, :1]], dim=1)
        return CopyingPrompts(tokens.to(device_of(self.model)), answers.to(device_of(self.model)))

    def _common_words(self, tokenizer: Any) -> Int[Tensor, " cue"]:
        """A tokenizer learns its commonest words first. Without one, the first tokens stand in."""
        spellings = [] if tokenizer is None else tokenizer.convert_ids_to_tokens(list(range(self.known)))
        words = [index for index, spelling in enumerate(spellings) if _WORD.fullmatch(spelling or "")]
        ordinary = (index for index in range(self.known) if index not in self._start)
        return torch.tensor(list(islice(words if len(words) >= 4 else ordinary, _CUES)))
