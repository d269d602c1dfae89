"""Generating text with a vector or other edits in force."""

from collections.abc import Iterable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from probes.backends.hooks.shifting import activation_shape, require_writable
from probes.core.averaging import each_batch
from probes.core.checks import Model, ProbeError, check_count, describe, require_finite
from probes.core.modes import exact
from probes.core.prompts import Prompts
from probes.core.running import Edits, run
from probes.tasks.function_vectors import FunctionVector
from probes.tasks.spans import encode, require_causal, tokenizer_of


@exact
def generate(
    model: Model,
    prompts: Iterable[str] | str,
    *,
    steer: FunctionVector | None = None,
    edits: Edits = (),
    max_new_tokens: int = 16,
    batch_size: int | None = None,
) -> list[str]:
    """Continues each prompt with its likeliest tokens, until the text's end token or ``max_new_tokens``.

    Each step runs the whole text again, so an edit sees every position, and long texts are slow.

    Args:
        prompts: Strings.
        steer: A `FunctionVector`, which is added at its hook, at each prompt's last token. Its ``opening`` goes before
            the prompt, and spaces that end the prompt are left to the answer.
        edits: Pairs of a hook's name and a function from its activation to a replacement, as for `record`. They see
            prompts of one length at a time, without padding.
        max_new_tokens: The most tokens to add, within what the model can read.

    Returns:
        The new text of each prompt.

    Examples:
        >>> probes.generate(lm, ["Kenya:"], steer=vector, max_new_tokens=5)  # doctest: +SKIP
    """
    tokenizer = tokenizer_of(model)
    texts = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else [prompts]
    rows = [encode(tokenizer, _as_steered(text, steer)) if isinstance(text, str) and text else [] for text in texts]
    if not rows or not all(rows):
        raise ProbeError("Each prompt is a string with some text: give a list of them, such as ['Kenya:'].")
    check_count("max_new_tokens", max_new_tokens, most=max(1, model.cfg.n_ctx + 1 - max(map(len, rows))))
    require_causal(model)
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
    batched = Prompts(model, padded, padded >= 0, hybrid=True)
    edits = list(edits)
    if steer is not None:
        _check_vector(batched, steer)
    ends = getattr(getattr(model.original_model, "generation_config", None), "eos_token_id", None)
    stops = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    found = [""] * len(rows)
    for batch in each_batch(batched, "Generating", batch_size):
        tokens = batch.tokens
        length = tokens.shape[1]
        steering = [] if steer is None else [(steer.hook, partial(_add, steer.strength * steer.vector, length - 1))]
        for _ in range(max_new_tokens):
            logits = run(model, tokens, steering + edits)
            require_finite(model, logits.amax(dim=1), "logits")
            tokens = torch.cat([tokens, logits.argmax(dim=1, keepdim=True)], dim=1)
            if all(stops.intersection(new) for new in tokens[:, length:].tolist()):
                break
        numbers = torch.arange(len(rows), device=tokens.device)[batch.rows].tolist()
        for row, new in zip(numbers, tokens[:, length:].tolist(), strict=True):
            end = next((index for index, token in enumerate(new) if token in stops), len(new))
            # By itself, a first token would lose its space under some tokenizers.
            before = tokenizer.decode(rows[row])
            after = tokenizer.decode(rows[row] + new[:end])
            found[row] = after.removeprefix(before) if after.startswith(before) else tokenizer.decode(new[:end])
    return found


def _as_steered(text: str, steer: FunctionVector | None) -> str:
    """Spelled like the prompts that the vector was tested on."""
    if not isinstance(steer, FunctionVector):
        return text
    text = text.removeprefix(steer.opening.rstrip(" ")).rstrip(" ")
    return steer.opening + (text.lstrip(" ") if steer.opening.endswith(" ") else text)


def _check_vector(prompts: Prompts, steer: FunctionVector) -> None:
    if not isinstance(steer, FunctionVector):
        raise ProbeError(f"steer is {describe(steer)}: give what function_vector returned, or use edits.")
    if activation_shape(prompts.model, steer.hook, prompts.specimen()) != steer.vector.shape:
        raise ProbeError(
            f"This vector is of {steer.origin.get('model')}, and does not fit this model: find one for it."
        )
    require_writable(prompts.model, [steer.hook], prompts.specimen())


def _add(vector: Float[Tensor, " d_model"], position: int, stream: Tensor) -> Tensor:
    stream = stream.clone()
    stream[:, position] += vector.to(stream)
    return stream
