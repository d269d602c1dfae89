"""Each token's full-output accuracy, from the stream that ``mean_field.py`` expects of it.

x        = final norm(the token's stream + one shared prompt's noise)
margin   = the token's logit at x − the largest other logit
forecast = the mean over shared prompts of sigmoid(margin)
"""

from collections.abc import Iterator

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Generator, Tensor

from probes.copying.mean_field import MeanField
from probes.copying.prompts import CopyingTest, Ids
from probes.core.checks import Model, device_of
from probes.core.model_facts import refusal, weight_and_bias
from probes.core.modes import exact
from probes.core.progress import progress

_TOKENS_AT_ONCE, _NOISES = 256, 128
_RIVALS_PER_TOKEN, _RIVALS_PER_PROMPT = 24, 16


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
        token_ids: The tokens to forecast, by default all. A token's forecast does not depend on the others.
        examples: As for `measure_copying`.
        cues: As for `measure_copying`.
        generator: The source of the shared prompts. By default, one of seed 0.

    Returns:
        The accuracies, ``[token]``.

    Examples:
        >>> worst = probes.forecast_copying(pythia).argsort()[:20]  # doctest: +SKIP
    """
    test = CopyingTest(model, examples, cues, generator)
    ids = torch.arange(test.size) if token_ids is None else test.checked(token_ids)
    return torch.cat([margins.sigmoid().mean(dim=1) for _, margins in Forecaster(test).all(ids)])


class Forecaster:
    def __init__(self, test: CopyingTest) -> None:
        self.field, model = MeanField(test), test.model
        (W_U, self._b_U), self.norm = weight_and_bias(model, "U"), getattr(model, "ln_final", torch.nn.Identity())
        self._rows, self._noise, final = W_U.T, self.field.noise[:_NOISES], self.field.final
        # A soft cap or a scale leaves the order of the logits as it is. Rounding may break a tie.
        if len(W_U) != final.shape[1] or (self._logits(final).argmax(dim=1) == self.field.chosen).float().mean() < 0.9:
            raise refusal(model, "The forecast needs logits that follow from the final norm and the output weights")
        self._usual = _rivals(
            self._logits(self._noise + final.mean(dim=0)), self.field.shared.answers[:_NOISES, 0], _RIVALS_PER_PROMPT
        )

    def all(self, ids: Int[Tensor, " token"]) -> Iterator[tuple[Tensor, Tensor]]:
        """For one part of the tokens at a time: their mean normalised streams, and margins ``[token, prompt]``."""
        with progress("Forecasting", len(ids)) as advance:
            for part in ids.to(device_of(self.field.model)).split(_TOKENS_AT_ONCE):
                logits, streams = self.field(part)
                x = self.norm(streams[:, None] + self._noise)
                yield x.mean(dim=1), self._margins(part, x, _rivals(logits, part, _RIVALS_PER_TOKEN))
                advance(len(part))

    def _logits(self, streams: Float[Tensor, "n d_model"]) -> Float[Tensor, "n output"]:
        return torch.addmm(self._b_U, self.norm(streams[None])[0], self._rows.T)

    def _margins(
        self, ids: Int[Tensor, " token"], x: Float[Tensor, "token prompt d_model"], rivals: Int[Tensor, "token rival"]
    ) -> Float[Tensor, "token prompt"]:
        """Only the likeliest rivals of the token, and of the prompt, are tried."""
        own = torch.cat([ids[:, None], rivals], dim=1)
        logits = torch.baddbmm(self._b_U[own][:, None], x, self._rows[own].mT)
        usual = einsum(x, self._rows[self._usual], "t n d, n rival d -> t n rival") + self._b_U[self._usual]
        usual = usual.masked_fill_(self._usual == ids[:, None, None], -torch.inf)
        return logits[..., 0] - torch.maximum(logits[..., 1:].amax(dim=2), usual.amax(dim=2))


def _rivals(logits: Float[Tensor, "n output"], own: Int[Tensor, " n"], count: int) -> Int[Tensor, "n rival"]:
    return logits.scatter_(1, own[:, None], -torch.inf).topk(min(count, logits.shape[1] - 1), sorted=False).indices
