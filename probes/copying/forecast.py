"""Each token's full-output accuracy, from the stream that ``mean_field.py`` expects of it.

x        = final norm(the token's stream + one shared prompt's noise)
margin   = the token's logit at x − the largest other logit, after any scale and soft cap
forecast = the mean over shared prompts of sigmoid(margin)
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Generator, Tensor

from probes.copying.mean_field import MeanField
from probes.copying.prompts import CopyingTest, Ids
from probes.copying.rivals import Rivals
from probes.core.checks import Model, device_of
from probes.core.layers import weight_and_bias
from probes.core.logit_map import LogitMap
from probes.core.model_facts import refusal
from probes.core.modes import exact, full_precision
from probes.core.progress import progress

_TOKENS_AT_ONCE = 256
_NOISES = 128
_RIVALS_PER_TOKEN = 24
_RIVALS_PER_PROMPT = 16


@exact
def forecast_copying(
    model: Model,
    token_ids: Ids | None = None,
    *,
    examples: int = 4,
    cues: Ids | None = None,
    generator: Generator | None = None,
) -> Float[Tensor, " token"]:
    """Each token's expected full-output accuracy in `measure_copying`, without running a prompt for it.

    A token's embedding is carried through the weights to the query, along attention that is known from 256 shared
    prompts and shifts with the token's keys. The forecast is the share of shared prompts in which that would lift the
    token above all others. Nothing is fitted to accuracies, and edits to the weights take effect.

    Args:
        model: A causal language model with TransformerLens's names, in evaluation mode.
        token_ids: The tokens to forecast, by default all that the tokenizer has. A token's forecast does not depend on
            the others.
        examples: As for `measure_copying`.
        cues: As for `measure_copying`.
        generator: The source of the shared prompts. By default, one of seed 0.

    Returns:
        The accuracies, ``[token]``.

    Examples:
        >>> worst = probes.forecast_copying(pythia).argsort()[:20]  # doctest: +SKIP
    """
    test = CopyingTest(model, examples, cues, generator)
    ids = torch.arange(test.vocabulary) if token_ids is None else test.checked(token_ids)
    forecaster = Forecaster(test)
    margins = (forecaster.output(race.own) - forecaster.output(race.rival) for race in forecaster.races(ids))
    return torch.cat([margin.sigmoid().mean(dim=1) for margin in margins])


class Race(NamedTuple):
    """Some tokens' mean normalised streams, their logits, and their best rivals', before any scale and soft cap."""

    stream: Float[Tensor, "token d_model"]
    own: Float[Tensor, "token prompt"]
    rival: Float[Tensor, "token prompt"]


class Forecaster:
    def __init__(self, test: CopyingTest) -> None:
        model = test.model
        W_U, self._b_U = weight_and_bias(model, "U")
        self._rows = W_U.T
        self.norm = getattr(model, "ln_final", torch.nn.Identity())
        with full_precision():
            self.field = MeanField(test)
            self.output = self._logit_map()
        self._noise = self.field.noise[:_NOISES]
        usual = self._normed(self._noise + self.field.final.mean(dim=0))
        self._rivals = Rivals(self._rows, self._b_U, usual.mean(dim=0))
        self._usual = self._rivals(usual, self.field.shared.answers[:_NOISES, 0], _RIVALS_PER_PROMPT)

    def races(self, ids: Int[Tensor, " token"]) -> Iterator[Race]:
        """For one part of the tokens at a time. Only the likeliest rivals of a token, and of a prompt, are tried."""
        with progress("Forecasting", len(ids)) as advance:
            for part in ids.to(device_of(self.field.model)).split(_TOKENS_AT_ONCE):
                streams = self.field(part)
                x = self.norm(streams[:, None] + self._noise)
                rivals = self._rivals(self._normed(streams), part, _RIVALS_PER_TOKEN)
                tried = torch.cat([part[:, None], rivals], dim=1)
                logits = torch.baddbmm(self._b_U[tried][:, None], x, self._rows[tried].mT)
                usual = einsum(x, self._rows[self._usual], "t n d, n rival d -> t n rival") + self._b_U[self._usual]
                usual.masked_fill_(self._usual == part[:, None, None], -torch.inf)
                yield Race(x.mean(dim=1), logits[..., 0], torch.maximum(logits[..., 1:].amax(dim=2), usual.amax(dim=2)))
                advance(len(part))

    def _normed(self, streams: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        return self.norm(streams[None])[0]

    def _logit_map(self) -> LogitMap:
        real = self.field.logits
        if self._rows.shape == (real.shape[1], self.field.final.shape[1]):
            linear = torch.addmm(self._b_U, self._normed(self.field.final[: len(real)]), self._rows.T)
            if found := LogitMap.measured(self.field.model, linear, real):
                return found
        raise refusal(
            self.field.model, "The forecast needs logits that follow from the final norm and the output weights"
        )
