"""How well a language model copies each token from its context."""

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from probes.copying.prompts import CopyingTest, Ids
from probes.core.checks import Model, ProbeError, check_count, holds
from probes.core.intervals import wilson_interval
from probes.core.modes import exact
from probes.core.progress import progress
from probes.core.result import Result
from probes.core.running import run

MEASURES = ("two_choice", "full", "outside")


@exact
def measure_copying(
    model: Model,
    token_ids: Ids,
    *,
    examples: int = 4,
    prompts: int = 24,
    cues: Ids | None = None,
    generator: Generator | None = None,
    batch_size: int | None = None,
    keep_episodes: bool = False,
) -> Result:
    """The test of Chan et al. (2022) on a causal language model, with each of some tokens as the label to copy.

    A prompt shows two pairs of a cue and a label in random order, and ends with the cue of the token under test, as in
    ``cue TOKEN other-cue other-label ... cue``.

    Args:
        model: A causal language model with TransformerLens's names, in evaluation mode.
        token_ids: The tokens to test.
        examples: How often a prompt shows each of its two pairs, up to 1,000.
        prompts: Prompts for each token. All of them together may hold 100 million tokens.
        cues: The ids that each prompt's two cues and its other label are drawn from. By default, the tokenizer's first
            1,000 lower-case words of four letters or more, or without a tokenizer, the first 1,000 tokens.
        batch_size: Prompts to run at once. By default, as many as suit the device.
        keep_episodes: Whether to keep each prompt's values, in ``per_episode``.

    Returns:
        A `Result` with the axes measure and token, and Wilson's intervals. ``two_choice`` is how often the token beats
        the other label, ``full`` how often it beats the whole vocabulary, and ``outside`` how often the answer is
        neither label. The baseline ``reliability`` is the correlation to expect between these ``full`` figures and
        those of fresh prompts: the split-half correlation, with Spearman and Brown's correction. ``two_choice
        reliability`` and ``outside reliability`` are the others'. They are NaN if the tokens do not differ.

    Examples:
        >>> result = probes.measure_copying(pythia, range(1000, 1200))  # doctest: +SKIP
        >>> result.select(measure="full").values, result.baselines["reliability"]  # doctest: +SKIP
    """
    test = CopyingTest(model, examples, cues, generator)
    check_count("prompts", prompts)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    ids = test.checked(token_ids)
    test.check_prompts(int(prompts) * len(ids))
    found = []
    with progress("Measuring copying", prompts * len(ids)) as advance:
        for batch in test.prompts(ids.repeat(prompts)).batches(batch_size):
            found.append(outcomes(run(model, batch.tokens), batch.answers))
            advance(len(batch.tokens))
    each = torch.cat(found, dim=1).unflatten(1, (prompts, -1)).transpose(0, 1)
    names = ("two_choice reliability", "reliability", "outside reliability")
    baselines = {name: _reliability(part) for name, part in zip(names, each.unbind(1), strict=True)}
    axes = {"measure": list(MEASURES), "token": ids.tolist()}
    values = each.mean(dim=0)
    kept = each if keep_episodes else None
    return Result("share of prompts", axes, values, *wilson_interval(values, prompts), prompts, baselines, kept)


def outcomes(logits: Float[Tensor, "n output"], answers: Int[Tensor, "n 2"]) -> Float[Tensor, "measure n"]:
    check_logits(logits)
    right, other = logits.gather(1, answers).T
    chosen = logits.argmax(dim=1, keepdim=True) == answers
    return torch.stack([right > other, chosen[:, 0], ~chosen.any(dim=1)]).float()


def check_logits(logits: Float[Tensor, "n output"]) -> None:
    """A NaN loses every comparison, and so would pass for a failure to copy. A banned token may be at -∞."""
    if not holds(logits.amax(dim=1).isfinite()):
        raise ProbeError(
            "This model's logits are NaN or infinite on some prompts: call model.float(), or mend its hooks."
        )


def _reliability(each: Float[Tensor, "prompt token"]) -> Float[Tensor, ""]:
    halves = torch.stack([each[::2].mean(dim=0), each[1::2].mean(dim=0)])
    halves = halves - halves.mean(dim=1, keepdim=True)
    correlation = (halves.prod(dim=0).sum() / halves.norm(dim=1).prod()).clamp(0, 1)
    return 2 * correlation / (1 + correlation)
