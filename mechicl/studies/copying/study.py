"""A language model's copying, measured on tokens drawn evenly from its vocabulary, forecast, and taken apart."""

from dataclasses import asdict
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

import probes
from mechicl.seeds import stream
from mechicl.studies.copying.intervals import mean, rank_correlation, share

BANDS = {"commonest tenth": 0.1, "to the median": 0.5, "past the median": 0.9, "rarest tenth": 1.0}
_WORST = 20

Study = dict[str, Any]
"""As the command's JSON holds it."""


def vocabulary(model: Any) -> int:
    """Without the tokens that only pad its weights."""
    return min(len(model.tokenizer), model.W_U.shape[1])


@probes.exact
def study_copying(
    model: Any, tokens: int, prompts: int, candidates: int | None, counts: Tensor | None, seed: int
) -> tuple[Study, Int[Tensor, " candidate"]]:
    """Also gives the ``candidates`` that were forecast, worst first. Without counts, a token's id stands for its rank,
    since a tokenizer learns common tokens first."""
    known = vocabulary(model)
    by_rank = torch.arange(known) if counts is None else counts.argsort(descending=True, stable=True)
    ends = pairwise([0, *(round(end * known) for end in BANDS.values())])
    bands = {name: by_rank[first:last] for name, (first, last) in zip(BANDS, ends, strict=True)}
    drawn = torch.randperm(known, generator=stream(seed, "tokens"))[: max(tokens, candidates or known)]
    sample, forecast = drawn[:tokens], probes.forecast_copying(model, drawn, generator=stream(seed, "forecast")).cpu()
    order = forecast.argsort(stable=True)
    measured, worst = (
        probes.measure_copying(model, ids, prompts=prompts, generator=stream(seed, name))
        for name, ids in (("sample", sample), ("worst", drawn[order[:_WORST]]))
    )
    study: Study = {"vocabulary": known, "candidates": len(drawn), "ranked_by": "id" if counts is None else "count"}
    try:
        options: dict[str, Any] = {"prompts": max(2, tokens), "generator": stream(seed, "explanation")}
        study["explanation"] = probes.explain_copying(model, bands, **options).to_dict()
    except probes.ProbeError as refusal:
        study["unexplained"] = str(refusal)
    values, full = measured.values.cpu(), measured.select(measure="full").values.cpu()
    scored = {name: values[:, torch.isin(sample, ids)] for name, ids in bands.items()} | {"all": values}
    study["bands"] = {
        name: {"tokens": part.shape[1]}
        | dict(zip(measured.axes["measure"], (share(x, prompts) for x in part), strict=True))
        for name, part in scored.items()
        if part.shape[1] > 1
    }
    predictors = {"forecast": forecast[:tokens]} | ({} if counts is None else {"count": counts[sample]})
    predictors |= _from_weights(model, sample, study.get("explanation", {}).get("heads"))
    study["correlations"] = {name: rank_correlation(each.cpu(), full, seed) for name, each in predictors.items()}
    study["error"] = asdict(mean((forecast[:tokens] - full).abs()))
    study["reliability"] = measured.to_dict()["baselines"]["reliability"]
    study["sample"] = _listed(model, measured, forecast[:tokens])
    study["worst"] = _listed(model, worst, forecast[order[:_WORST]])
    return study, drawn[order]


def _from_weights(model: Any, ids: Int[Tensor, " token"], heads: list[str] | None) -> dict[str, Tensor]:
    """The plain OV copying score is ``W_E[token] W_V W_O W_U[token]``, summed over the induction heads."""
    inward, outward = model.W_E[ids], model.W_U.T[ids] - model.W_U.mean(dim=1)
    found, written = {"embedding norm": inward.norm(dim=1), "output norm": outward.norm(dim=1)}, 0 * outward
    for layer, head in (map(int, name[1:].split("H")) for name in heads or []):
        attention = model.blocks[layer].attn
        written += inward @ attention.W_V[head * len(attention.W_V) // len(attention.W_O)] @ attention.W_O[head]
    return found | ({"OV copying score": torch.linalg.vecdot(written, outward)} if heads else {})


def _listed(model: Any, measured: probes.Result, forecast: Float[Tensor, " token"]) -> list[dict[str, Any]]:
    """A token that is part of a character has no text, and is shown as the tokenizer spells it."""
    rows = []
    for index, expected, values in zip(
        measured.axes["token"], forecast.tolist(), measured.values.T.tolist(), strict=True
    ):
        text = model.tokenizer.decode([index])
        text = model.tokenizer.convert_ids_to_tokens(index) if "\ufffd" in text else text
        figures = {"forecast": expected} | dict(zip(measured.axes["measure"], values, strict=True))
        rows.append({"id": index, "text": text} | {name: round(value, 4) for name, value in figures.items()})
    return rows
