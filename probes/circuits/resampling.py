"""Holding prompts out of a search, and repeating a search to see whether it finds the same edges."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Generator, Tensor

from probes.circuits.graph import Edges
from probes.core.checks import ProbeError, check_count, holds
from probes.core.contrast import Contrast
from probes.core.moments import NoGap

T = TypeVar("T")

_SHARE = 6
_FEWEST = 4
_MOST = 64


def split(task: Contrast, held_out: int | None, generator: Generator) -> tuple[Contrast, Contrast]:
    """The prompts to search on, and those to test on. With none held out, both are the ``task`` itself."""
    total = len(task.prompts)
    if holds((task.prompts.tokens == task.prompts.twins) | ~task.prompts.real):
        raise NoGap("Every counterfactual is the same as its prompt, so no edge matters: give ones that differ.")
    if held_out is None:
        held_out = min(total // _SHARE, _MOST) if total >= _SHARE * _FEWEST else 0
    check_count("held_out", held_out, least=0)
    if held_out >= total:
        raise ProbeError(f"held_out={held_out} leaves none of the {total} prompts to search on: hold out fewer.")
    if not held_out:
        return task, task
    rows = _shuffled(task, generator)
    searched = rows[held_out:].sort().values
    tested = rows[:held_out].sort().values
    # Prompts from templates often repeat, and a repeat of one that is searched is no test.
    pairs = torch.cat([task.prompts.tokens, task.prompts.twins], dim=1)
    kinds = pairs.unique(dim=0, return_inverse=True)[1]
    tested = tested[~torch.isin(kinds[tested], kinds[searched])]
    return (task[searched], task[tested]) if len(tested) else (task, task)


def repeats(task: Contrast, search: Callable[[Contrast], T], generator: Generator) -> list[T]:
    """The search again, with the ``generator``'s next draws: on all the prompts, and on each half of them."""
    if len(task.prompts) < 2:
        raise ProbeError("One prompt has no halves: give more, or leave stability out.")
    return [search(task), *(search(task[half]) for half in _shuffled(task, generator).tensor_split(2))]


def agreement(found: Edges, again: Edges, first: Edges, second: Edges) -> tuple[Edges, dict[str, float]]:
    """The edges that all four searches found, and Jaccard's index between the seeds and between the halves."""
    pairs = {"seeds": (found, again), "halves": (first, second)}
    overlap = {name: float((a & b).sum() / (a | b).sum().clamp(min=1)) for name, (a, b) in pairs.items()}
    return found & again & first & second, overlap


def _shuffled(task: Contrast, generator: Generator) -> Tensor:
    rows = torch.randperm(len(task.prompts), generator=generator, device=generator.device)
    return rows.to(task.prompts.tokens.device)
