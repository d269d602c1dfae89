"""Output weights that read what a token brings to the query."""

import torch
from jaxtyping import Float, Integer
from torch import Generator, Tensor

from probes.copying.forecast import Forecaster
from probes.copying.prompts import CopyingTest, Ids
from probes.core.checks import Model, ProbeError, checked_tokens
from probes.core.modes import probe
from probes.core.prompts import TOKENS_PER_BATCH
from probes.core.running import watch
from probes.core.sites import SITES

_RIDGE, _MENDED_SHARE = 0.05, 0.8


@probe
def repair_copying(
    model: Model,
    token_ids: Ids,
    text_tokens: Integer[Tensor, "passage position"],
    *,
    examples: int = 4,
    cues: Ids | None = None,
    generator: Generator | None = None,
) -> Float[Tensor, "d_model output"]:
    """New output weights, with which some tokens should win four fifths of the prompts of `measure_copying`.

    Each token's weights gain the linear discriminant of the stream that `forecast_copying` expects of it, against
    ordinary text and other prompts. That is the change which lifts its logit there with the least effect on those.

    Args:
        model: A causal language model with TransformerLens's names, in evaluation mode. It is not changed.
        token_ids: The tokens to repair.
        text_tokens: Passages of ordinary text, without padding. Give several times as many tokens as the model is wide.
        examples: As for `measure_copying`.
        cues: As for `measure_copying`.
        generator: The source of the shared prompts. By default, one of seed 0.

    Returns:
        A copy of ``W_U`` with new columns for those tokens. If the model ties ``W_U`` to its embeddings, as GPT-2 does,
        untie them before you write it there.

    Examples:
        >>> W_U = probes.repair_copying(pythia, worst, pythia.to_tokens(text))  # doctest: +SKIP
    """
    test = CopyingTest(model, examples, cues, generator)
    ids, text = test.checked(token_ids).unique(), checked_tokens(model, text_tokens)
    if text.numel() < model.cfg.d_model:
        raise ProbeError(
            f"{text.numel()} tokens of text cannot show what is ordinary: give {model.cfg.d_model} or more."
        )
    forecaster, last = Forecaster(test), SITES["resid_post"].hook_name(model.cfg.n_layers - 1)
    pieces = text.split(min(TOKENS_PER_BATCH, getattr(model.cfg, "n_ctx", None) or TOKENS_PER_BATCH), dim=1)
    passages = [part for piece in pieces for part in piece.split(TOKENS_PER_BATCH // piece.shape[1])]
    streams = [watch(model, part, [last])[1][last].flatten(0, 1) for part in passages]
    others = forecaster.norm(torch.cat([*streams, forecaster.field.final])[None])[0].cpu().double()
    # Moments about zero, not about the mean: with no bias to correct it, the change must vanish on the mean too.
    moments = others.T @ others / len(others)
    moments += (_RIDGE * others.var(dim=0).median() + 1e-12) * torch.eye(len(moments))
    signals, margins = (torch.cat(parts).cpu().double() for parts in zip(*forecaster.all(ids), strict=True))
    readers = torch.linalg.solve(moments, signals.T)
    lacking = (-margins).quantile(_MENDED_SHARE, dim=1).clamp(min=0)
    W_U = model.W_U.detach().clone()
    W_U[:, ids] += (readers * lacking / (readers * signals.T).sum(dim=0)).to(W_U)
    return W_U
