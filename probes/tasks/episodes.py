"""A task's episodes as lists of tokens, and as the tensors that a probe runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from probes.core.task_layout import ANSWER, LAST, TaskLayout
from probes.tasks.spans import Span, Text, partners, places, shared_start


class Episode(NamedTuple):
    """The answers' first ``given`` tokens are fed to the model and not scored. ``wrong`` may be empty."""

    clean: Text
    corrupt: Text
    right: list[int]
    wrong: list[int]
    given: int = 0

    @property
    def shared(self) -> int:
        """How many first tokens the two answers have in common, short of the last of either."""
        return shared_start(self.right[:-1], self.wrong[:-1])

    @property
    def forked(self) -> bool:
        return self.shared < min(len(self.right), len(self.wrong)) - 1


def role_names(episodes: list[Episode]) -> list[str]:
    """In the order in which a prompt shows them."""
    names: list[str] = []
    for order in dict.fromkeys(tuple(dict.fromkeys(span.role for span in each.clean.spans)) for each in episodes):
        for index, role in enumerate(order):
            if role not in names:
                later = [names.index(each) for each in order[index:] if each in names]
                names.insert(min(later, default=len(names)), role)
    return [*(name for name in names if name != LAST), LAST]


def lay_out(episodes: list[Episode], device: torch.device) -> TaskLayout:
    tails = [max(len(each.right), len(each.wrong), 1) - 1 for each in episodes]
    names = role_names(episodes) + [ANSWER] * any(tails)
    lengths = [
        max(len(each.clean.tokens), len(each.corrupt.tokens)) + tail for each, tail in zip(episodes, tails, strict=True)
    ]
    width = max(lengths)
    slots: dict[tuple[Span, int], int] = {}

    def filled(row: list[int], filler: int = -1) -> list[int]:
        return row + [filler] * (width - len(row))

    rows: dict[str, list] = {name: [] for name in ("tokens", "roles", "slots", "partners", "targets")}
    for episode, tail in zip(episodes, tails, strict=True):
        answers = [episode.right, episode.wrong]
        branches = answers if episode.forked else [max(answers, key=len)] * 2
        sides = episode.clean, episode.corrupt
        clean, corrupt = (side.spans + [Span(ANSWER, step) for step in range(tail)] for side in sides)
        unscored = [-1] * (len(episode.clean.tokens) - 1 + episode.given)
        rows["tokens"].append(
            [[filled(side.tokens + each[:-1], side.tokens[-1]) for each in branches] for side in sides]
        )
        rows["roles"].append(filled([names.index(span.role) for span in clean]))
        # A first token's activations are unlike any other's, so it has a slot of its own.
        rows["slots"].append(filled([0, *(slots.setdefault(place, len(slots) + 1) for place in places(clean)[1:])], 0))
        rows["partners"].append([filled(partners(clean, corrupt)), filled(partners(corrupt, clean))])
        rows["targets"].append([filled(unscored + answer[episode.given :]) for answer in answers])
    tensors: dict[str, Tensor] = {name: torch.tensor(values, device=device) for name, values in rows.items()}
    return TaskLayout(
        role_names=names,
        real=torch.arange(width, device=device) < torch.tensor(lengths, device=device)[:, None],
        tokens=tensors["tokens"],
        forked=torch.tensor([each.forked for each in episodes], device=device),
        roles=tensors["roles"],
        slots=tensors["slots"],
        partners=tensors["partners"],
        targets=tensors["targets"].mT,
        whole=any(tail > each.given for each, tail in zip(episodes, tails, strict=True)),
    )
