"""From text to tokens that know their roles, and from a prompt's tokens to their partners in its counterfactual."""

import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from probes.core.checks import Model, ProbeError, agree, device_of
from probes.core.modes import exact
from probes.core.running import run
from probes.core.structure import without_hooks
from probes.core.task_layout import LAST
from probes.core.tokens import check_runnable

Pieces = Sequence[tuple[str, str]]
"""A prompt's text, as each span's role and its words."""

_START = "start"


class Span(NamedTuple):
    """``number`` counts the later spans of the same role, so the spans of two prompts pair up from their ends."""

    role: str
    number: int


class Text(NamedTuple):
    tokens: list[int]
    spans: list[Span]
    """Each token's."""


def tokenizer_of(model: Model) -> Any:
    if (tokenizer := getattr(model, "tokenizer", None)) is None:
        raise ProbeError("Text needs a language model with its tokenizer: open one with probes.load_model.")
    return tokenizer


@exact
def require_causal(model: Model) -> None:
    check_runnable(model)
    tokens = torch.tensor([[3, 4], [3, 5]], device=device_of(model))
    with without_hooks(model):
        first, second = run(model, tokens, at=tokens == 3)
    if not agree(first, second, max(1e-4, 8 * torch.finfo(first.dtype).eps)):
        raise ProbeError("This model reads later tokens too, so it cannot continue a text: use a causal one.")


def encode(tokenizer: Any, text: str) -> list[int]:
    """With whatever the tokenizer opens a text with, and without what it ends one with."""
    return opening_tokens(tokenizer) + tokenizer.encode(text, add_special_tokens=False, verbose=False)


def opening_tokens(tokenizer: Any) -> list[int]:
    found = tokenizer("a", return_special_tokens_mask=True)
    return found["input_ids"][: [*found["special_tokens_mask"], 0].index(0)]


def encode_answer(tokenizer: Any, prompt: str, answer: str, space: bool) -> list[int]:
    """The tokens that the answer has after this prompt, or by itself where it would merge with the prompt's last."""
    if space and _needs_space(prompt[-1], answer[0]):
        answer = " " + answer
    alone, joined = tokenizer([prompt, prompt + answer], add_special_tokens=False, verbose=False)["input_ids"]
    tokens = joined[len(alone) :]
    if joined[: len(alone)] != alone:
        tokens = tokenizer.encode(answer, add_special_tokens=False)
    unknown = tokenizer.unk_token_id in tokens and tokenizer.unk_token not in answer
    if unknown or not tokens:
        raise ProbeError(f"The model's tokenizer cannot spell the answer {answer!r}: leave it out.")
    return tokens


def _needs_space(before: str, after: str) -> bool:
    if before.isspace() or after.isspace() or before in '([{"“‘/-' or after in ".,;:!?)]}'’":
        return False
    unspaced = unicodedata.name(before, "").startswith(("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH"))
    return not unspaced and not (before.isdigit() and after.isdigit())


def by_pieces(tokenizer: Any, pieces: Pieces) -> Text:
    """The text is encoded whole. A token belongs to the span in which it ends."""
    text = "".join(words for _, words in pieces)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in found:
        raise ProbeError("This tokenizer does not say where its tokens lie in a text: give the prompts as strings.")
    later = Counter(role for role, _ in pieces)
    spans = []
    for role, _ in pieces:
        later[role] -= 1
        spans.append(Span(role, later[role]))
    ends = list(accumulate(len(words) for _, words in pieces))
    opening = opening_tokens(tokenizer)
    own = [spans[bisect_left(ends, max(end, 1))] for _, end in found["offset_mapping"]]
    return _ended(opening + found["input_ids"], [Span(_START, 0)] * len(opening) + own)


def by_difference(clean: list[int], corrupt: list[int]) -> tuple[Text, Text]:
    """Both, as what they start with alike, what differs, and what they end with alike."""
    shorter = min(len(clean), len(corrupt)) - 1
    prefix = min(shared_start(clean, corrupt), shorter)
    suffix = min(shared_start(clean[-2::-1], corrupt[-2::-1]), shorter - prefix)
    if len(clean) != len(corrupt) and prefix + suffix == shorter:
        # Words that only one side has need a partner, which is the token beside them.
        if suffix:
            suffix -= 1
        elif prefix:
            prefix -= 1

    def text(tokens: list[int]) -> Text:
        lengths = {"prefix": prefix, "difference": len(tokens) - 1 - prefix - suffix, "suffix": suffix + 1}
        return _ended(tokens, [Span(role, 0) for role, length in lengths.items() for _ in range(length)])

    return text(clean), text(corrupt)


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))


def _ended(tokens: list[int], spans: list[Span]) -> Text:
    if not tokens:
        raise ProbeError("A prompt has no tokens: give each some text.")
    return Text(tokens, [*spans[:-1], Span(LAST, 0)])


def places(spans: list[Span]) -> list[tuple[Span, int]]:
    """Each token's span, and how many of that span's tokens follow it."""
    later = Counter(spans)
    found = []
    for span in spans:
        later[span] -= 1
        found.append((span, later[span]))
    return found


def partners(ours: list[Span], theirs: list[Span]) -> list[int]:
    """Spans are lined up at their ends. A longer one's early tokens all get the shorter one's first, and none -1."""
    positions = {place: position for position, place in enumerate(places(theirs))}
    lengths = Counter(theirs)
    return [positions.get((span, min(back, lengths[span] - 1)), -1) for span, back in places(ours)]
