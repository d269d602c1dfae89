"""Three tasks for finding circuits in GPT-2, in sentences of our own."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.ioi import Prompts, sample_prompts, single_tokens, tokenized

EVENTS = "war siege famine voyage reign feud truce drought lease alliance inquiry revival dispute journey"
SPANS = (
    "The {event} went on from the year {century}{year} to the year {century}",
    "The {event} began in {century}{year} and was over by {century}",
    "Records of the {event} run from {century}{year} until {century}",
)
PEOPLE = "farmer doctor pilot teacher singer lawyer student driver painter soldier nurse author guard manager dancer"
PHRASES = (
    "The {subject} behind the {other}",
    "In the morning the {subject} next to the {other}",
    "The {subject} that the {other} visited",
    "We think the {subject} near the old {other}",
)
VERBS = (" is", " are"), (" was", " were"), (" has", " have")


def greater_than(model: Any, n: int, seed: int) -> Prompts:
    """After Hanna et al. (2023): a span of years must end after it starts, and the counterfactual's starts at 01.

    The answers are two years that lie equally far after and before the start.
    """
    rng = random.Random(seed)
    texts = []
    answers: list[list[str]] = []
    while len(answers) < n:
        century = rng.randint(11, 17)
        year = rng.randint(12, 88)
        distance = rng.randint(2, 10)
        starts = [f"{year}", "01"]
        if all(model.tokenizer.tokenize(f" {century}{start}")[1:] == [start] for start in starts):
            span = rng.choice(SPANS)
            event = rng.choice(EVENTS.split())
            texts += [span.format(event=event, century=century, year=start) for start in starts]
            answers.append([f"{year + distance:02}", f"{year - distance:02}"])
    return tokenized(model, texts, answers)


def agreement(model: Any, n: int, seed: int) -> Prompts:
    """A verb must agree with its subject across another noun. The counterfactual's subject has the other number."""
    rng = random.Random(seed)
    texts = []
    answers = []
    people = [word for word in PEOPLE.split() if len(single_tokens(model, [word, f"{word}s"])) == 2]
    for _ in range(n):
        subject, other = rng.sample(people, 2)
        phrase = rng.choice(PHRASES)
        verbs = rng.choice(VERBS)
        numbers = rng.sample([0, 1], 2)
        other = other + rng.choice(["", "s"])
        texts += [phrase.format(subject=subject + "s" * plural, other=other) for plural in numbers]
        answers.append([verbs[plural] for plural in numbers])
    return tokenized(model, texts, answers)


TASKS: dict[str, Callable[[Any, int, int], Prompts]] = {
    "indirect-object": partial(sample_prompts, all_names=True),
    "flipped-object": partial(sample_prompts, flip=True),
    "greater-than": greater_than,
    "agreement": agreement,
}
