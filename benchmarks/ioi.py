"""Prompts for the indirect-object task of Wang et al. (2022), in sentences of our own."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

import probes

GPT2 = "openai-community/gpt2"
NAMES = (
    "Adam Alice Amy Andrew Anna Brian Carl Charles Claire Daniel David Edward Emily Emma Eric Frank George Grace Helen "
    "Henry Jack James Jane Jason John Julia Kate Kevin Laura Lisa Lucy Mark Martin Mary Michael Paul Peter Rachel "
    "Richard Robert Ruth Sam Sarah Simon Susan Thomas Tom William"
)
PLACES = "market library station beach office museum park school hospital garden"
THINGS = "book ring ticket letter drink key ball coat camera basket"
TEMPLATES = (
    "When {first} and {second} went to the {place}, {subject} gave a {thing} to",
    "After {first} and {second} left the {place}, {subject} handed a {thing} to",
    "While {first} and {second} were waiting at the {place}, {subject} passed a {thing} to",
    "Then, {first} and {second} had a long day at the {place}. {subject} gave a {thing} to",
    "When {first} and {second} found a {thing} at the {place}, {subject} decided to give it to",
    "Yesterday {first} and {second} met at the {place}, and {subject} offered a {thing} to",
)


class Prompts(NamedTuple):
    clean: Int[Tensor, "episode position"]
    corrupt: Int[Tensor, "episode position"]
    answers: Int[Tensor, "episode 2"]
    mask: Int[Tensor, "episode position"]


def whole_graph(model: Any, prompts: Prompts) -> probes.Graph:
    """Each edge stands for all positions, as in the published circuits."""
    length = prompts.clean.shape[1]
    return probes.Graph.of(model, length, {"all": torch.ones(length, dtype=torch.bool)})


def single_tokens(model: Any, words: Iterable[str]) -> list[str]:
    return [word for word in words if len(model.tokenizer.encode(f" {word}", add_special_tokens=False)) == 1]


def tokenized(model: Any, texts: list[str], answers: list[list[str]]) -> Prompts:
    """Each clean text is followed by its counterfactual."""
    texts = [model.tokenizer.bos_token + text for text in texts]
    ids = [list(map(model.to_single_token, pair)) for pair in answers]
    batch = model.tokenizer(texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
    return Prompts(batch.input_ids[::2], batch.input_ids[1::2], torch.tensor(ids), batch.attention_mask[::2])


def sample_prompts(model: Any, n: int, seed: int, all_names: bool = False, flip: bool = False) -> Prompts:
    """As in Hanna et al. (2024), the counterfactual has a third name in place of the subject's second mention.

    With ``all_names`` it has three new names, as in Conmy et al. (2023). With ``flip`` that mention is the other name,
    which flips the answer, as in MIB (Mueller et al., 2025).
    """
    rng = random.Random(seed)
    names = single_tokens(model, NAMES.split())
    texts = []
    answers = []
    for _ in range(n):
        receiver, subject, third = rng.sample(names, 3)
        first, second = rng.sample([receiver, subject], 2)
        words = {"first": first, "second": second, "place": rng.choice(PLACES.split())}
        template = rng.choice(TEMPLATES)
        words["thing"] = rng.choice(THINGS.split())
        others = rng.sample([name for name in names if name not in (receiver, subject)], 3) if all_names else []
        mention = receiver if flip else third
        changed = dict(zip(("first", "second", "subject"), others or (first, second, mention), strict=True))
        texts += [template.format(subject=subject, **words), template.format(**words | changed)]
        answers.append([f" {receiver}", f" {subject}"])
    return tokenized(model, texts, answers)
