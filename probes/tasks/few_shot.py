"""Drawing few-shot prompts, and their counterfactuals, from pairs of an input and an output."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from probes.core.checks import ProbeError, check_choice
from probes.tasks.spans import Pieces

TEMPLATE = "{input}: {output}\n"
COUNTERFACTUALS = ("shuffled", "query", "zero-shot")

_TRIES = 20
_FEWEST_ALIKE = 5
"""With fewer distinct texts of some length, drawing among them would give the true one away."""

Pair = tuple[str, str]


def checked_pairs(pairs: Any) -> list[Pair]:
    """Without the space around their words, and each once."""
    found = []
    for index, pair in enumerate(pairs.items() if isinstance(pairs, dict) else pairs):
        words: Any = (pair.get("input"), pair.get("output")) if isinstance(pair, dict) else pair
        listed = isinstance(words, tuple | list) and len(words) == 2
        if not (listed and all(isinstance(word, str) and word.strip() for word in words)):
            raise ProbeError(f"Pair {index} is {pair!r:.60}: give an input and an output, as two strings with text.")
        found.append((words[0].strip(), words[1].strip()))
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Recipe:
    """All that few-shot prompts are drawn from."""

    pairs: list[Pair]
    shots: int
    counterfactual: str
    template: str

    def __post_init__(self) -> None:
        check_choice("counterfactual", self.counterfactual, COUNTERFACTUALS)
        if re.findall(r"\{input\}|\{output\}", str(self.template)) != ["{input}", "{output}"]:
            raise ProbeError(f"A template has {{input}} and then {{output}}, once each: give one such as {TEMPLATE!r}.")
        inputs = len({word for word, _ in self.pairs})
        if inputs < self.shots + 2 or len({output for _, output in self.pairs}) < 2:
            raise ProbeError(
                f"{self.shots} shots need {self.shots + 2} different inputs and two different outputs, and these pairs "
                f"have {inputs} inputs: give more pairs, or fewer shots."
            )

    def draw(self, n: int, seed: int, length: Callable[[str], int]) -> Iterator[tuple[Pieces, Pieces, str, str]]:
        """Each prompt, its counterfactual, and its right and wrong answers. No query returns before all had a turn.

        A word that the counterfactual replaces gives way to one of the same ``length`` where there are enough of those.
        The prompts themselves do not depend on the kind of counterfactual.
        """
        rng = random.Random(seed)
        like_input = self._by_length(0, length)
        like_output = self._by_length(1, length)
        outputs: dict[str, set[str]] = defaultdict(set)
        for word, output in self.pairs:
            outputs[word].add(output)
        queries: list[Pair] = []
        for _ in range(n):
            queries = queries or rng.sample(self.pairs, min(n, len(self.pairs)))
            query, right = queries.pop()
            shown = {query}
            examples = []
            for _ in range(self.shots):
                examples.append(self._other(rng, self.pairs, shown))
                shown.add(examples[-1][0])
            other, wrong = self._rival(rng, like_input[query], shown, outputs[query])
            shuffled = [(word, self._other(rng, like_output[output], {word, query})[1]) for word, output in examples]
            corrupt = {"shuffled": (shuffled, query), "query": (examples, other), "zero-shot": ([], query)}
            yield self.pieces(examples, query), self.pieces(*corrupt[self.counterfactual]), right, wrong

    def pieces(self, examples: list[Pair], query: str) -> Pieces:
        """It ends with the space before the output, if the template has one."""
        before, between, after = self._parts
        pieces = []
        for word, output in examples:
            pieces += [("separator", before), ("example input", word), ("separator", between)]
            pieces += [("example output", output), ("separator", after)]
        return [*pieces, ("separator", before), ("query", query), ("separator", between)]

    @property
    def _parts(self) -> list[str]:
        return re.split(r"\{input\}|\{output\}", self.template)

    def _by_length(self, side: int, length: Callable[[str], int]) -> dict[str, list[Pair]]:
        """For each input or each output, the pairs that may give another in its place."""
        lead = " " * self._parts[side].endswith(" ")
        lengths = {pair[side]: length(lead + pair[side]) for pair in self.pairs}
        groups = defaultdict(list)
        for pair in self.pairs:
            groups[lengths[pair[side]]].append(pair)
        varied = {size: group for size, group in groups.items() if len({pair[side] for pair in group}) >= _FEWEST_ALIKE}
        return {word: varied.get(size, self.pairs) for word, size in lengths.items()}

    def _rival(self, rng: random.Random, alike: list[Pair], shown: set[str], right: set[str]) -> Pair:
        """Another query, whose output is wrong for this one. If it can be, it is none of the examples."""
        found = _pick(rng, alike, shown, right) or _pick(rng, self.pairs, shown, right)
        if found := found or _pick(rng, self.pairs, set(), right):
            return found
        raise ProbeError(f"One input has all the outputs, {sorted(right)!r:.60}, so none is wrong: give more pairs.")

    def _other(self, rng: random.Random, alike: list[Pair], inputs: set[str]) -> Pair:
        found = _pick(rng, alike, inputs, set()) or _pick(rng, self.pairs, inputs, set())
        assert found is not None
        return found


def _pick(rng: random.Random, pool: list[Pair], inputs: set[str], outputs: set[str]) -> Pair | None:
    """One that has none of these inputs and outputs. A few tries usually spare going through a long list."""
    for _ in range(_TRIES):
        word, output = rng.choice(pool)
        if word not in inputs and output not in outputs:
            return word, output
    allowed = [(word, output) for word, output in pool if word not in inputs and output not in outputs]
    return rng.choice(allowed) if allowed else None
