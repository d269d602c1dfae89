"""A language model's copying, measured on tokens drawn evenly from its vocabulary, forecast, and taken apart."""

import math
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

import probes
from mechicl.seeds import stream
from mechicl.studies.copying.intervals import rank_correlation, share
from mechicl.studies.copying.result import Band, CopyingStudy, Token
from mechicl.studies.shared.intervals import mean_of

BANDS = {"commonest tenth": 0.1, "to the median": 0.5, "past the median": 0.9, "rarest tenth": 1.0}
_WORST = 20


def vocabulary(model: Any) -> int:
    """Without the tokens that only pad its weights."""
    return min(len(model.tokenizer), model.W_U.shape[1])


@probes.exact
def study_copying(
    model: Any, name: str, tokens: int, prompts: int, candidates: int, counts: Tensor | None, seed: int
) -> CopyingStudy:
    """With 0 ``candidates``, all tokens are forecast. Without counts, a token's id stands for its rank, since a
    tokenizer learns common tokens first."""
    known = vocabulary(model)
    by_rank = torch.arange(known) if counts is None else counts.argsort(descending=True, stable=True)
    ends = pairwise([0, *(round(end * known) for end in BANDS.values())])
    bands = {band: by_rank[first:last] for band, (first, last) in zip(BANDS, ends, strict=True)}

    drawn = torch.randperm(known, generator=stream(seed, "tokens"))[: max(tokens, candidates or known)]
    forecast = probes.forecast_copying(model, drawn, generator=stream(seed, "forecast")).cpu()
    order = forecast.argsort(stable=True)
    sample = drawn[:tokens]
    measured = probes.measure_copying(model, sample, prompts=prompts, generator=stream(seed, "sample"))
    worst = probes.measure_copying(model, drawn[order[:_WORST]], prompts=prompts, generator=stream(seed, "worst"))

    explanation = unexplained = None
    try:
        explanation = probes.explain_copying(model, bands, prompts=tokens, generator=stream(seed, "explanation"))
    except probes.ProbeError as refusal:
        unexplained = str(refusal)

    values = measured.values.cpu()
    by_band = {band: values[:, torch.isin(sample, ids)] for band, ids in bands.items()} | {"all": values}
    predictors = {"forecast": forecast[:tokens]}
    if counts is not None:
        predictors["count"] = counts[sample]
    predictors |= _from_weights(model, sample, explanation.heads if explanation else [])
    full = measured.select(measure="full").values.cpu()
    reliability = float(measured.baselines["reliability"])
    return CopyingStudy(
        model=name,
        vocabulary=known,
        candidates=len(drawn),
        ranked_by="id" if counts is None else "count",
        bands={band: _band(part, prompts) for band, part in by_band.items() if part.shape[1] > 1},
        sample=_listed(model, measured, forecast[:tokens]),
        worst=_listed(model, worst, forecast[order[:_WORST]]),
        correlations={predictor: rank_correlation(each.cpu(), full, seed) for predictor, each in predictors.items()},
        error=mean_of((forecast[:tokens] - full).abs()),
        reliability=None if math.isnan(reliability) else reliability,
        explanation=explanation,
        unexplained=unexplained,
        worst_first=drawn[order].tolist(),
    )


def _band(values: Float[Tensor, "measure token"], prompts: int) -> Band:
    two_choice, full, outside = (share(measure, prompts) for measure in values)
    return Band(values.shape[1], two_choice, full, outside)


def _from_weights(model: Any, ids: Int[Tensor, " token"], heads: list[str]) -> dict[str, Tensor]:
    """The plain OV copying score is ``W_E[token] W_V W_O W_U[token]``, summed over the induction heads."""
    inward = model.W_E[ids]
    outward = model.W_U.T[ids] - model.W_U.mean(dim=1)
    found = {"embedding norm": inward.norm(dim=1), "output norm": outward.norm(dim=1)}
    written = torch.zeros_like(outward)
    for layer, head in (map(int, name[1:].split("H")) for name in heads):
        attention = model.blocks[layer].attn
        written += inward @ attention.W_V[head * len(attention.W_V) // len(attention.W_O)] @ attention.W_O[head]
    return found | ({"OV copying score": torch.linalg.vecdot(written, outward)} if heads else {})


def _listed(model: Any, measured: probes.Result, forecast: Float[Tensor, " token"]) -> list[Token]:
    """A token that is part of a character has no text, and is shown as the tokenizer spells it."""
    figures = torch.cat([forecast[None], measured.values.cpu()]).double().round(decimals=4)
    tokens = []
    for index, row in zip(measured.axes["token"], figures.T.tolist(), strict=True):
        text = model.tokenizer.decode([index])
        if "\ufffd" in text:
            text = model.tokenizer.convert_ids_to_tokens(index)
        tokens.append(Token(index, text, *row))
    return tokens
