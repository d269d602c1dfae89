"""Output weights that read what a token brings to the query."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from jaxtyping import Float, Int, Integer
from torch import Generator, Tensor

from probes.copying.forecast import Forecaster
from probes.copying.prompts import CopyingTest, Ids
from probes.core.checks import Model, ProbeError, describe, device_of, is_integer
from probes.core.layers import weight_and_bias
from probes.core.modes import probe
from probes.core.prompts import TOKENS_PER_BATCH, Mask
from probes.core.running import watch
from probes.core.sites import SITES
from probes.core.tokens import checked_mask

_RIDGE = 0.05
_MENDED_SHARE = 0.8


@probe
def repair_copying(
    model: Model,
    token_ids: Ids,
    text_tokens: Integer[Tensor, "passage position"],
    *,
    examples: int = 4,
    cues: Ids | None = None,
    generator: Generator | None = None,
    attention_mask: Mask = None,
) -> Float[Tensor, "d_model output"]:
    """New output weights, with which some tokens should win four fifths of the prompts of `measure_copying`.

    Each token's weights gain the linear discriminant of the stream that `forecast_copying` expects of it, against
    ordinary text and other prompts. That is the change which lifts its logit there with the least effect on those.

    Args:
        model: A causal language model with TransformerLens's names, in evaluation mode. It is not changed.
        token_ids: The tokens to repair.
        text_tokens: Passages of ordinary text, of any length. Give several times as many tokens as the model is wide.
            Like the prompts, they are run behind the tokenizer's BOS token if it has one.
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
    ids = test.checked(token_ids).unique()
    passages = _passages(test, text_tokens, attention_mask)
    if (length := sum(map(len, passages))) < model.cfg.d_model:
        raise ProbeError(f"{length} tokens of text cannot show what is ordinary: give {model.cfg.d_model} or more.")
    forecaster = Forecaster(test)
    last = SITES["resid_post"].hook_name(model.cfg.n_layers - 1)
    streams = [watch(model, batch, [last])[1][last].flatten(0, 1) for batch in _batches(test, passages)]
    others = forecaster.norm(torch.cat([*streams, forecaster.field.final])[None])[0].cpu().double()
    # Moments about zero, not about the mean: with no bias to correct it, the change must vanish on the mean too.
    moments = others.T @ others / len(others)
    moments += (_RIDGE * others.var(dim=0).median() + 1e-12) * torch.eye(len(moments))
    signals, own, rival = (torch.cat(parts).cpu().double() for parts in zip(*forecaster.races(ids), strict=True))
    readers = torch.linalg.solve(moments, signals.T)
    lacking = (rival - own).quantile(_MENDED_SHARE, dim=1).clamp(min=0)
    W_U = weight_and_bias(model, "U")[0].clone()
    W_U[:, ids] += (readers * lacking / (readers * signals.T).sum(dim=0)).to(W_U)
    return W_U


def _passages(test: CopyingTest, tokens: Tensor, mask: Mask) -> list[Int[Tensor, " position"]]:
    """Without their padding, and without the BOS token, even one that TransformerLens made up."""
    model = test.model
    if not is_integer(tokens) or tokens.ndim != 2 or not tokens.numel():
        raise ProbeError(f"text_tokens must be an integer tensor [passages, positions], not {describe(tokens)}.")
    tokens = tokens.to(device_of(model), torch.long)
    real = checked_mask(model, tokens, mask)
    bos = getattr(getattr(model, "tokenizer", None), "bos_token_id", None)
    passages = list(tokens) if real is None else [row[kept] for row, kept in zip(tokens, real, strict=True)]
    passages = [passage[1:] if int(passage[0]) == bos else passage for passage in passages]
    if len(text := torch.cat(passages)):
        test.checked(text.unique(), "text_tokens")
    return passages


def _batches(test: CopyingTest, passages: list[Int[Tensor, " position"]]) -> Iterator[Int[Tensor, "n position"]]:
    """Pieces that fit the model, each opened as a prompt is."""
    longest = min(TOKENS_PER_BATCH, getattr(test.model.cfg, "n_ctx", None) or TOKENS_PER_BATCH)
    by_length = defaultdict(list)
    for passage in filter(len, passages):
        for piece in passage.split(longest - len(test.start)):
            by_length[len(piece)].append(torch.cat([piece.new_tensor(test.start), piece]))
    for pieces in by_length.values():
        yield from torch.stack(pieces).split(TOKENS_PER_BATCH // len(pieces[0]))
