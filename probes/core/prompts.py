"""A probe's tokens, with their padding, as batches that have none.

Episodes that are padded alike share a batch, and their padding is cut off. So no model ever sees a mask, and a padded
episode gives what it would give alone. Positions in arguments and results are still the columns of the user's tensor.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.core.checks import Model, ProbeError, check_count, checked_indices, describe, holds
from probes.core.task_layout import TaskLayout
from probes.core.tokens import check_model, check_runnable, checked_mask, checked_tokens, outer_pads, within_limits

TOKENS_PER_BATCH = 1200
"""As many stay in a CPU's cache. Other devices take 16 times that."""

Mask = Tensor | TaskLayout | None
"""``[episode, position]``, with 1 or true for a real token and 0 for padding. A task brings its own."""
Positions = Iterable[int | str] | int | str | Tensor | None
"""Columns, of which -1 is each prompt's last token; a task's roles; or a boolean mask, for each episode or for all."""


@dataclass(frozen=True)
class Batch:
    """Some episodes that are padded alike, with their padding cut off.

    Attributes:
        tokens: Their real tokens, ``[n, position]``.
        rows: Which episodes they are. ``answers[batch.rows]`` are their answers.
        columns: The columns of the user's tensor that hold those tokens.
        width: The number of columns in the user's tensor.
        twins: Their counterfactuals' tokens, if they have any, and else their own.
        forked: Whether each episode has two rows running, for a task's right answer and for its wrong one.

    Examples:
        >>> [batch.tokens.shape for batch in probes.Prompts(model, episodes.tokens).batches(10)]
        [torch.Size([10, 17]), torch.Size([6, 17])]
    """

    tokens: Int[Tensor, "n position"]
    rows: slice | Int[Tensor, " n"]
    columns: list[int]
    width: int
    twins: Int[Tensor, "n position"]
    forked: bool = False

    @property
    def padded(self) -> bool:
        return len(self.columns) < self.width

    def of(self, x: Tensor) -> Tensor:
        """Its part of a tensor ``[episode, position, ...]``."""
        return x[self.rows][:, self.columns] if self.padded else x[self.rows]

    def by_episode(self, values: Float[Tensor, "*cell n"]) -> Float[Tensor, "*cell episode"]:
        """Both rows of a forked episode have its value, and a gradient is shared between them at twice its size."""
        return values.unflatten(-1, (-1, 2)).mean(dim=-1) if self.forked else values

    def widen(self, x: Float[Tensor, "..."], dim: int, fill: Tensor | float = 0.0) -> Float[Tensor, "..."]:
        """From its own positions along ``dim`` to the user's columns, with ``fill`` at the padding."""
        if not self.padded:
            return x
        wide = x.new_zeros(*x.shape[:dim], self.width, *x.shape[dim + 1 :]) + fill
        return wide.index_copy(dim, torch.tensor(self.columns, device=x.device), x)


class Prompts:
    """A probe's tokens, checked against the model and split into batches without padding.

    Args:
        mask: 1 for a real token and 0 for padding, on either side.
        name: What messages call the mask.
        hybrid: Whether to allow a model with layers that have no attention.

    Examples:
        >>> len(probes.Prompts(model, episodes.tokens))
        16
    """

    def __init__(
        self, model: Model, tokens: Any, mask: Any = None, name: str = "attention_mask", hybrid: bool = False
    ) -> None:
        (check_runnable if hybrid else check_model)(model)
        tokens = checked_tokens(model, tokens)
        self.model = model
        self.layout = mask if isinstance(mask, TaskLayout) else None
        self.mask = checked_mask(model, tokens, self.layout.real if self.layout else mask, name)
        self.tokens = self.twins = within_limits(model, tokens, self.mask)
        if self.layout:
            self.twins = within_limits(model, self.layout.tokens[:, 1, 0], self.mask)
        self.width = tokens.shape[1]
        self._groups: list[tuple[Tensor, list[int]]] = []
        if (traits := self.layout.kinds if self.layout else self.mask) is not None:
            kinds = traits.cpu().unique(dim=0, return_inverse=True)[1]
            real = self.real.cpu()
            for rows in kinds.argsort(stable=True).split(kinds.bincount().tolist()):
                self._groups.append((rows.to(self.tokens.device), real[rows[0]].nonzero()[:, 0].tolist()))

    @classmethod
    def paired(cls, model: Model, clean: Any, corrupt: Any, mask: Any) -> "Prompts":
        """With counterfactuals as its ``twins``. They must be padded as the clean prompts are."""
        prompts = cls(model, clean, mask)
        if prompts.layout:
            return prompts
        prompts.twins = within_limits(model, checked_tokens(model, corrupt, like=prompts.tokens), prompts.mask)
        ours, theirs = (outer_pads(model, tokens) for tokens in (prompts.tokens, prompts.twins))
        if ours is not None and theirs is not None and not holds(alike := (ours == theirs).all(dim=1)):
            raise ProbeError(
                f"The two prompts of episode {int(alike.int().argmin())} are padded differently, so their positions "
                "do not pair up: give each counterfactual as many tokens as its clean prompt."
            )
        return prompts

    def __len__(self) -> int:
        return len(self.tokens)

    def part(self, rows: Int[Tensor, " n"]) -> "Prompts":
        mask = self.layout[rows] if self.layout else self.real[rows]
        return Prompts.paired(self.model, self.tokens[rows], self.twins[rows], mask)

    def by_role(self) -> "Prompts":
        """The same task, in batches whose episodes have their roles at the same positions."""
        assert self.layout is not None
        return Prompts(self.model, self.tokens, replace(self.layout, by_role=True))

    @property
    def position_labels(self) -> list[Any]:
        """The labels of a result's axis of positions: a task's roles, or the columns."""
        return self.layout.role_names if self.layout else list(range(self.width))

    def along_positions(self, batch: Batch, parts: Float[Tensor, "*cell position n"]) -> Tensor:
        """From parts of a sum at a batch's own positions to those along `position_labels`."""
        if not self.layout:
            return batch.widen(parts, parts.ndim - 2)
        roles = torch.stack([batch.of(self.layout.mask(name)) for name in self.layout.role_names])
        return torch.einsum("...pn,rnp->...rn", parts, roles.to(parts))

    @property
    def real(self) -> Bool[Tensor, "episode position"]:
        return torch.ones_like(self.tokens, dtype=torch.bool) if self.mask is None else self.mask

    @property
    def to_end(self) -> Int[Tensor, "episode position"]:
        """How many real tokens follow each one, and 0 at the padding. A task's answers count down from -1."""
        if self.layout:
            return self.layout.ends[:, None] - torch.arange(self.width, device=self.tokens.device)
        return (self.real.sum(dim=1, keepdim=True) - self.real.cumsum(dim=1)) * self.real

    @property
    def order(self) -> Int[Tensor, " episode"]:
        """The episodes, as the batches bring them."""
        if not self._groups:
            return torch.arange(len(self), device=self.tokens.device)
        return torch.cat([rows for rows, _ in self._groups])

    def batches(self, batch_size: int | None = None, tokens: int = TOKENS_PER_BATCH) -> list[Batch]:
        """Without a ``batch_size``, each has about as many ``tokens`` on a CPU."""
        if batch_size is not None:
            check_count("batch_size", batch_size)
        budget = tokens * (1 if self.tokens.is_cpu else 16)
        if not self._groups:
            size = batch_size or max(1, budget // self.width)
            parts = [slice(start, start + size) for start in range(0, len(self), size)]
            columns = list(range(self.width))
            return [Batch(self.tokens[part], part, columns, self.width, self.twins[part]) for part in parts]
        return [
            self._batch(part, columns)
            for rows, columns in self._groups
            for part in rows.split(batch_size or max(1, budget // len(columns)))
        ]

    def _batch(self, rows: Int[Tensor, " n"], columns: list[int]) -> Batch:
        if not (self.layout and self.layout.forked[rows[0]]):
            return Batch(self.tokens[rows][:, columns], rows, columns, self.width, self.twins[rows][:, columns])
        tokens, twins = self.layout.tokens[rows][..., columns].transpose(0, 1).flatten(1, 2)
        return Batch(tokens, rows.repeat_interleave(2), columns, self.width, twins, forked=True)

    def specimen(self) -> Int[Tensor, "2 position"]:
        """One of the longest episodes and its twin, which differ if any such pair does. Models are checked on them."""
        batch = max(self.batches(len(self)), key=lambda batch: len(batch.columns))
        pairs = torch.stack([batch.tokens, batch.twins], dim=1)
        return pairs.index_select(0, (pairs[:, 0] != pairs[:, 1]).sum(dim=1).argmax()[None])[0]

    def measured(self, at: Any) -> Bool[Tensor, "episode position"] | None:
        """Where a metric is taken, or ``None`` for the last real token."""
        if self.layout:
            self.layout.require_one_token("This probe")
        if at is None:
            return None
        if not holds(filled := (at := self.positions(at, "at")).any(dim=1)):
            raise ProbeError(
                f"at marks no real token of episode {int(filled.int().argmin())}, which then has no value: mark a "
                "position in each episode, or leave that one out."
            )
        return at

    def positions(self, chosen: Any, name: str = "positions") -> Bool[Tensor, "episode position"]:
        """A mask from any form of `Positions`."""
        if chosen is None:
            return self.layout.roles >= 0 if self.layout else self.real
        if isinstance(chosen, Iterable) and not isinstance(chosen, Tensor | np.ndarray):
            chosen = [chosen] if isinstance(chosen, str) else list(chosen)
            if self.layout and any(isinstance(each, str) for each in chosen):
                return torch.stack([self.layout.mask(role) for role in chosen]).any(dim=0)
        mask = as_mask(chosen, self.width)
        if mask is not None and mask.shape in (self.tokens.shape, self.tokens.shape[1:]):
            return mask.to(self.tokens.device) & self.real
        if mask is not None or getattr(chosen, "ndim", 1) > 1:
            raise ProbeError(
                f"{name} is {describe(chosen if mask is None else mask)}: give a list of positions, or a boolean mask "
                f"of shape [{self.width}] or {list(self.tokens.shape)}."
            )
        chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
        chosen = chosen if isinstance(chosen, list) else [chosen]
        chosen = [each.tolist() if hasattr(each, "tolist") else each for each in chosen]
        if len(set(map(str, chosen))) < len(chosen):
            raise ProbeError(
                f"{name} repeats a position, and a list holds for all episodes alike. A mask needs {self.width} "
                f"entries. For one position an episode, give torch.arange({self.width}) == places[:, None]."
            )
        if not chosen or any(isinstance(each, slice | str) for each in chosen):
            raise ProbeError(f"{name} names no positions: give a list or a range of them, a mask, or None for all.")
        back = [each for each in chosen if isinstance(each, Integral) and -self.width <= int(each) < 0]
        ahead = [each for each in chosen if each not in back]
        mask = torch.zeros_like(self.real)
        if ahead:
            mask[:, checked_indices("position", ahead, self.width)] = True
        for each in back:
            mask |= self.to_end == -int(each) - 1
        return mask & self.real


def as_mask(chosen: Any, width: int) -> Bool[Tensor, "..."] | None:
    """The mask that a tensor, an array or a list stands for, or ``None`` if it lists positions.

    Zeros and ones, one for each column, are a mask: as positions they would repeat. Only two columns leave a doubt,
    and there ``[0, 1]`` is both positions.
    """
    try:
        values = chosen if isinstance(chosen, Tensor) else torch.as_tensor(np.array(chosen))
    except (TypeError, ValueError, RuntimeError):
        return None
    if values.dtype == torch.bool:
        return values
    repeats = values.shape[-1:] == (width,) and (values.ndim > 1 or len(values.unique()) < width)
    return values.bool() if repeats and holds((values == 0) | (values == 1)) else None
