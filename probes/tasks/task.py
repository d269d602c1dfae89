"""Prompts, counterfactuals and answers, from text."""

import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, final

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, check_count, describe, device_of
from probes.core.task_layout import ANSWER, LAST, TaskLayout
from probes.tasks.episodes import Episode, lay_out, role_names
from probes.tasks.few_shot import TEMPLATE, Recipe, checked_pairs
from probes.tasks.files import MOST_ROWS, read_task_file
from probes.tasks.spans import (
    Pieces,
    by_difference,
    by_pieces,
    encode,
    encode_answer,
    require_causal,
    shared_start,
    tokenizer_of,
)

_MOST_SHOTS = 1000
_MOST_TOKENS = 5_000_000

Prompt = str | Mapping[str, str] | Pieces
File = str | os.PathLike[str]


@final
@dataclass(frozen=True, eq=False)
class Task:
    """Prompts, their counterfactuals and their answers. It stands for the tokens, answers and mask in every probe.

    An answer is scored whole: its log-probability is the sum over its tokens, ``logit_diff`` is the right answer's less
    the wrong one's, and ``accuracy`` counts only answers whose every token is the likeliest. Positions go by role.

    Attributes:
        clean: The prompts.
        corrupt: Their counterfactuals, which may be longer or shorter.
        right: The right answers.
        wrong: The wrong ones, if it has any.
        seed: What its prompts were drawn with, if they were.
        episodes: Each prompt's tokens, with its counterfactual's and its answers'.
        tokenizer: What made those. The task fits any model that has the same.
        recipe: A few-shot task's ``pairs``, ``shots``, ``counterfactual`` and ``template``.

    Examples:
        >>> task = probes.Task.few_shot(lm, "capitals.csv", shots=5, n=64)  # doctest: +SKIP
        >>> probes.patch_activations(lm, task, "z", positions="last token", metric="log_prob")  # doctest: +SKIP
    """

    clean: list[str] = field(repr=False)
    corrupt: list[str] = field(repr=False)
    right: list[str] = field(repr=False)
    wrong: list[str] = field(repr=False)
    seed: int | None
    episodes: list[Episode] = field(repr=False)
    tokenizer: Any = field(repr=False)
    recipe: Recipe | None = field(default=None, repr=False)

    @classmethod
    def from_text(
        cls,
        model: Model,
        clean: Iterable[Prompt],
        corrupt: Iterable[Prompt],
        right: Iterable[str],
        wrong: Iterable[str] | None = None,
        *,
        space: bool = True,
    ) -> "Task":
        """From lists of strings. Its roles are ``prefix``, ``difference``, ``suffix`` and ``last token``.

        For roles of your own, give each prompt and counterfactual as a dictionary from role to text. With ``space``,
        an answer gets the space that it lacks after a word. Spaces that end a prompt always go to its answer.
        """
        tokenizer = tokenizer_of(model)
        given = {"clean": clean, "corrupt": corrupt, "right": right} | ({} if wrong is None else {"wrong": wrong})
        lists: dict[str, list[Any]] = {name: _listed(name, each) for name, each in given.items()}
        if len({len(each) for each in lists.values()}) > 1:
            counts = ", ".join(f"{len(each)} {name}" for name, each in lists.items())
            raise ProbeError(f"The lists differ in length, with {counts}: give one of each for every prompt.")
        episodes = []
        total = 0
        for index, (prompt, twin, *answers) in enumerate(zip(*lists.values(), strict=True)):
            try:
                episodes.append(_episode(tokenizer, prompt, twin, answers, space))
            except ProbeError as error:
                raise ProbeError(f"In prompt {index}, {prompt!r:.60}: {error}") from None
            if (total := total + len(episodes[-1].clean.tokens)) > _MOST_TOKENS:
                raise ProbeError(f"This task has over {_MOST_TOKENS:,} tokens, which is the limit: give fewer prompts.")
        require_causal(model)
        texts = [[_joined(prompt).rstrip(" ") for prompt in lists[name]] for name in ("clean", "corrupt")]
        return cls(texts[0], texts[1], lists["right"], lists.get("wrong", []), None, episodes, tokenizer)

    @classmethod
    def few_shot(
        cls,
        model: Model,
        pairs: Iterable[Any] | File,
        shots: int = 5,
        n: int = 64,
        seed: int = 0,
        *,
        counterfactual: str = "shuffled",
        template: str = TEMPLATE,
    ) -> "Task":
        """``n`` prompts, each of some examples and a query that is none of them, from (input, output) pairs or a file.

        The ``counterfactual`` has the examples' outputs ``shuffled`` among all the pairs, another ``query``, or no
        examples (``zero-shot``). The wrong answer is that other query's. The roles are ``example input``,
        ``separator``, ``example output``, ``query`` and ``last token``.
        """
        check_count("shots", shots, least=0, most=_MOST_SHOTS)
        check_count("n", n, most=MOST_ROWS)
        check_count("seed", seed, least=0)
        if n * shots > _MOST_TOKENS // 4:
            raise ProbeError(
                f"This task would have over {_MOST_TOKENS:,} tokens, which is the limit: lower n or shots."
            )
        if isinstance(pairs, str | os.PathLike):
            if "input" not in (columns := read_task_file(pairs)):
                raise ProbeError(f"{pairs} holds whole prompts, and no pairs: open it with Task.from_file.")
            pairs = zip(columns["input"], columns["output"], strict=True)
        if not isinstance(pairs, Iterable):
            raise ProbeError(f"pairs is {describe(pairs)}: give a list of (input, output), or a file's name.")
        recipe = Recipe(checked_pairs(pairs), shots, counterfactual, template)
        tokenizer = tokenizer_of(model)
        drawn = recipe.draw(n, int(seed), lambda word: len(tokenizer.encode(word, add_special_tokens=False)))
        clean, corrupt, right, wrong = zip(*drawn, strict=True)
        return replace(cls.from_text(model, clean, corrupt, right, wrong, space=False), seed=int(seed), recipe=recipe)

    @classmethod
    def from_file(
        cls,
        model: Model,
        path: File,
        *,
        columns: Mapping[str, str] | None = None,
        n: int = 64,
        seed: int = 0,
        shots: int = 5,
        counterfactual: str = "shuffled",
        template: str = TEMPLATE,
    ) -> "Task":
        """From JSON, JSON Lines, CSV or TSV, of up to 100,000 rows and 20 million characters.

        The columns ``input`` and ``output`` make a `few_shot` task. With ``clean``, ``corrupt``, ``right`` and perhaps
        ``wrong``, it is one `from_text`, of a sample of ``n`` rows if there are more. ``columns`` gives other names
        for them, as in ``{"input": "country"}``.
        """
        check_count("n", n, most=MOST_ROWS)
        check_count("seed", seed, least=0)
        found = read_task_file(path, columns)
        if "input" in found:
            pairs = zip(found["input"], found["output"], strict=True)
            return cls.few_shot(model, pairs, shots, n, seed, counterfactual=counterfactual, template=template)
        count = len(found["clean"])
        rows = sorted(random.Random(int(seed)).sample(range(count), min(n, count)))
        texts = {name: [column[row] for row in rows] for name, column in found.items()}
        task = cls.from_text(model, texts["clean"], texts["corrupt"], texts["right"], texts.get("wrong"))
        return replace(task, seed=int(seed))

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, rows: Any) -> "Task":
        """Some of its prompts, by a slice, their numbers or a mask."""
        chosen = torch.arange(len(self))[rows].reshape(-1).tolist()
        if not chosen:
            raise ProbeError(f"That picks none of the task's {len(self)} prompts: pick at least one.")
        names = ("clean", "corrupt", "right", "wrong", "episodes")
        parts: dict[str, Any] = {
            name: [every[row] for row in chosen] for name in names if (every := getattr(self, name))
        }
        return replace(self, **parts)

    @property
    def roles(self) -> list[str]:
        """Its prompts' roles. Where an answer's first tokens are fed to the model, those have the role ``answer``."""
        return role_names(self.episodes)

    @property
    def tokens(self) -> Int[Tensor, "episode position"]:
        """The prompts alone, padded on the right, for `record` or for code of your own."""
        return self._prompts.tokens[:, 0, 0]

    @property
    def attention_mask(self) -> Bool[Tensor, "episode position"]:
        """Which of its ``tokens`` are real."""
        return self._prompts.real

    def mask(self, role: str) -> Bool[Tensor, "episode position"]:
        """Which of its ``tokens`` have this role."""
        return self._prompts.mask(role)

    def first_tokens(self) -> "Task":
        """The same, scored only on the first token at which the right answer and the wrong one differ."""
        episodes = []
        for index, episode in enumerate(self.episodes):
            shared = shared_start(episode.right, episode.wrong)
            if episode.wrong and shared == min(len(episode.right), len(episode.wrong)):
                raise ProbeError(
                    f"In prompt {index}, one of {self.right[index]!r} and {self.wrong[index]!r} starts the other, so "
                    "no token tells them apart: leave that prompt out."
                )
            cut = slice(shared + 1)
            episodes.append(episode._replace(right=episode.right[cut], wrong=episode.wrong[cut], given=shared))
        return replace(self, episodes=episodes)

    def reversed(self) -> "Task":
        """With the counterfactuals as its prompts and the prompts as their counterfactuals, and the same answers."""
        episodes = [each._replace(clean=each.corrupt, corrupt=each.clean) for each in self.episodes]
        return replace(self, clean=self.corrupt, corrupt=self.clean, episodes=episodes, recipe=None)

    def laid_out(self, model: Model, metric: Any, paired: bool) -> tuple[Tensor, Tensor, Tensor, TaskLayout]:
        """What a probe runs in its place. It holds only what the ``metric`` reads, and no answers without one."""
        tokenizer = tokenizer_of(model)
        if tokenizer is not self.tokenizer and tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise ProbeError("This task was made for a model with another tokenizer: make it again, with this model.")
        compares = metric in ("logit_diff", "two_choice")
        if compares and not self.wrong:
            raise ProbeError(f"{metric} needs wrong answers, and this task has none: give some, or metric='log_prob'.")
        episodes = self.episodes if paired else [each._replace(corrupt=each.clean) for each in self.episodes]
        if compares:
            # What the two answers start with alike cancels.
            episodes = [each._replace(given=each.shared) for each in episodes]
        elif not callable(metric):
            episodes = [each._replace(right=each.right if metric else [], wrong=[]) for each in episodes]
        layout = lay_out(episodes, device_of(model))
        answers = torch.tensor([each.right[-1:] + each.wrong[-1:] for each in episodes], dtype=torch.long)
        return layout.tokens[:, 0, 0], layout.tokens[:, 1, 0], answers, layout

    @cached_property
    def _prompts(self) -> TaskLayout:
        return lay_out([Episode(each.clean, each.clean, [], []) for each in self.episodes], torch.device("cpu"))


def _listed(name: str, given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else []
    if not 0 < len(listed) <= MOST_ROWS:
        raise ProbeError(f"{name} is {describe(given)}: give a list of 1 to {MOST_ROWS:,} strings.")
    return listed


def _pieces(prompt: Any) -> list[tuple[str, str]]:
    pieces = [("", prompt)] if isinstance(prompt, str) else prompt.items() if isinstance(prompt, Mapping) else prompt
    shaped = isinstance(pieces, Iterable) and all(isinstance(each, Sequence) and len(each) == 2 for each in pieces)
    if not (shaped and all(isinstance(part, str) for each in pieces for part in each)):
        raise ProbeError("A prompt is a string, or a dictionary from each role to its text.")
    if taken := {role for role, _ in pieces} & {LAST, ANSWER}:
        raise ProbeError(f"Every task has the role {min(taken)!r} already: give yours another name.")
    return list(pieces)


def _joined(prompt: Any) -> str:
    return "".join(words for _, words in _pieces(prompt))


def _without_last_spaces(prompt: Any) -> list[tuple[str, str]]:
    pieces = _pieces(prompt)
    while pieces and not pieces[-1][1].rstrip(" "):
        pieces.pop()
    if not pieces:
        raise ProbeError("A prompt or its counterfactual is empty: give each some text.")
    role, words = pieces.pop()
    return [*pieces, (role, words.rstrip(" "))]


def _episode(tokenizer: Any, prompt: Any, twin: Any, answers: list[Any], space: bool) -> Episode:
    if not all(isinstance(answer, str) and answer for answer in answers):
        raise ProbeError(f"An answer is a string with some text, and these are {answers!r:.60}.")
    if isinstance(prompt, str) != isinstance(twin, str):
        raise ProbeError("Only one of it and its counterfactual names its roles: give both as dictionaries.")
    sides = [_without_last_spaces(side) for side in (prompt, twin)]
    if isinstance(prompt, str):
        clean, corrupt = by_difference(*(encode(tokenizer, _joined(side)) for side in sides))
    else:
        clean, corrupt = (by_pieces(tokenizer, side) for side in sides)
    if _joined(prompt).endswith(" "):
        answers = [" " + answer.lstrip(" ") for answer in answers]
    right, *wrong = (encode_answer(tokenizer, _joined(sides[0]), answer, space) for answer in answers)
    if wrong == [right]:
        raise ProbeError(f"Its right answer and its wrong one are both {answers[0]!r}: give another wrong one.")
    return Episode(clean, corrupt, right, wrong[0] if wrong else [])
