"""Why a language model copies some bands of tokens worse than others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, final

import torch
from torch import Generator, Tensor

from probes.ablation import ablation_curve
from probes.attention import attention_scores
from probes.copying.factors import FACTORS, SOURCES, Factoring, margin
from probes.copying.measure import MEASURES
from probes.copying.prompts import CopyingPrompts, CopyingTest, Ids
from probes.core.checks import Model, ProbeError, check_choice, check_count
from probes.core.intervals import wilson_interval
from probes.core.modes import exact
from probes.core.moments import Mean
from probes.core.progress import progress
from probes.core.result import Result
from probes.core.sites import head_names
from probes.shapley import shapley_values

_LEAST_SCORE = 0.1
_CONTROLS = 3
_FEW = 64


@final
@dataclass(frozen=True)
class CopyingExplanation:
    """What `explain_copying` returns.

    Attributes:
        heads: The induction heads, best first. They were found on other prompts than every figure's.
        reference: The band that the others are compared with.
        ablation: Two-choice accuracy on that band with those heads mean-ablated, beside as many random heads. For a
            band of under 64 tokens, whose own mean would still hold their copies, the mean is over the vocabulary.
        accuracy: By band, the measures of `measure_copying`.
        sources: By band, the logits that the heads copy from the token's embedding, and from what earlier heads and
            MLPs wrote at its position.
        factors: By band, the mean of each factor of the right token's margin over its best rival.
        shortfall: By band, the logits of margin that each factor loses against the reference. They are Shapley values,
            and add up to the last, ``all``.

    Examples:
        >>> lost = probes.explain_copying(pythia, bands).shortfall.select(band="rare")  # doctest: +SKIP
        >>> shares = lost.values[:-1] / lost.values[-1]  # doctest: +SKIP
    """

    heads: list[str]
    reference: str
    ablation: Result
    accuracy: Result
    sources: Result
    factors: Result
    shortfall: Result

    def to_dict(self) -> dict[str, Any]:
        return {name: value.to_dict() if isinstance(value, Result) else value for name, value in vars(self).items()}


@exact
def explain_copying(
    model: Model,
    bands: Mapping[str, Ids],
    *,
    reference: str | None = None,
    examples: int = 4,
    prompts: int = 256,
    cues: Ids | None = None,
    generator: Generator | None = None,
) -> CopyingExplanation:
    """Finds a language model's induction heads, follows tokens through them, and splits each band's shortfall.

    The margin of the right token over its best rival is ``attention × copy length × alignment × output norm ÷ final
    scale + query's MLPs + other heads + bias − best rival``, exactly and in every prompt. The split says where logits
    are lost, which need not be where the loss began.

    Args:
        model: A causal language model with TransformerLens's names, in evaluation mode.
        bands: Token ids by the name of their band, such as common and rare ones.
        reference: The band to compare the others with. By default, the first.
        examples: As for `measure_copying`.
        prompts: Prompts for each band, each with a token drawn from it. A band's may hold 100 million tokens.
        cues: As for `measure_copying`.

    Returns:
        A `CopyingExplanation`. Its heads are those whose attention, from the query to the right label and not the
        other, scores 0.1 or more. A model with none is refused.

    Examples:
        >>> bands = {"common": range(300, 3000), "rare": range(45_000, 50_000)}
        >>> probes.explain_copying(pythia, bands).shortfall.plot()  # doctest: +SKIP
    """
    test = CopyingTest(model, examples, cues, generator)
    if not isinstance(bands, Mapping) or not bands:
        raise ProbeError("bands gives token ids by name, as in {'common': range(300, 3000), 'rare': [41_000, 47_000]}.")
    reference = next(iter(bands)) if reference is None else reference
    check_choice("band", reference, list(bands))
    check_count("prompts", prompts, least=2)
    test.check_prompts(prompts)
    pools = {name: test.checked(ids, f"The band {name!r}") for name, ids in bands.items()}

    def sample(name: str, n: int) -> CopyingPrompts:
        return test.prompts(pools[name][test.draw(len(pools[name]), n)])

    heads = _induction_heads(model, sample(reference, _FEW))
    few = sample(reference, _FEW)
    usual = few if len(pools[reference].unique()) >= _FEW else test.prompts(test.draw(test.vocabulary, _FEW))
    ablation = ablation_curve(
        model,
        few.tokens,
        few.answers,
        heads,
        sizes=[len(heads)],
        random_groups=_CONTROLS,
        metric="two_choice",
        generator=test.generator,
        reference_tokens=usual.tokens,
        reference_mask=torch.ones_like(usual.tokens),
        attention_mask=torch.ones_like(few.tokens),
    )
    factoring = Factoring(model, heads)
    state = test.generator.get_state()
    found = []
    with progress("Taking the copy apart", len(pools)) as advance:
        for name in pools:
            # Every band gets the same cues in the same order, as far as its tokens allow.
            test.generator.set_state(state)
            parts = zip(*map(factoring, sample(name, prompts).batches()), strict=True)
            found.append([torch.cat(part, dim=1) for part in parts])
            advance(1)
    factors, sources, outcomes = map(torch.stack, zip(*found, strict=True))
    named = [dict(zip(FACTORS, each, strict=True)) for each in factors]
    lost = [shapley_values(margin, each, named[list(pools).index(reference)], ["final scale"]) for each in named]
    shortfall = torch.stack([torch.stack([*each.values(), sum(each.values(), torch.zeros(()))]) for each in lost])

    def mean(quantity: str, values: Tensor, **axis: tuple[str, ...]) -> Result:
        gathered = Mean()
        gathered.add(values)
        return gathered.result(quantity, {"band": list(pools)} | {name: list(along) for name, along in axis.items()})

    accuracy = mean("share of prompts", outcomes, measure=MEASURES)
    low, high = wilson_interval(accuracy.values, prompts)
    return CopyingExplanation(
        heads,
        reference,
        ablation.select(size=len(heads)),
        replace(accuracy, low=low, high=high),
        mean("logits copied", sources, source=SOURCES),
        mean("mean", factors, factor=FACTORS),
        mean("logits of margin lost", shortfall, factor=(*FACTORS, "all")),
    )


def _induction_heads(model: Model, prompts: CopyingPrompts) -> list[str]:
    targets, candidates = prompts.right.new_zeros(2, *prompts.right.shape, prompts.right.shape[1])
    targets[:, -1] = prompts.right
    candidates[:, -1] = prompts.labels
    real = torch.ones_like(prompts.right)
    scores = attention_scores(model, prompts.tokens, targets, candidates, attention_mask=real).select(measure="score")
    scores_by_head = dict(zip(head_names(model), scores.values.flatten().tolist(), strict=True))
    heads = sorted(scores_by_head, key=lambda head: -scores_by_head[head])
    if not scores_by_head[heads[0]] >= _LEAST_SCORE:
        raise ProbeError(
            f"This model has no induction head on these prompts: its best, {heads[0]}, scores "
            f"{scores_by_head[heads[0]]:.2f}. So there is no copy to take apart: try more examples, or another model."
        )
    return [head for head in heads if scores_by_head[head] >= _LEAST_SCORE]
