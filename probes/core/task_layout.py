"""What a probe knows of a task of text beyond its tokens. It reaches the probe in the place of a padding mask."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from probes.core.checks import ProbeError

LAST = "last token"
ANSWER = "answer"


@dataclass(frozen=True, eq=False)
class TaskLayout:
    """A row is a prompt and then its answer but for that one's last token, padded on the right.

    The shorter of a prompt and its counterfactual is filled up at its end, where a causal model cannot be affected. So
    the two share their padding.

    Attributes:
        tokens: The prompt's and the counterfactual's, each followed by the right answer and by the wrong one.
        forked: The episodes whose two answers part before their ends, and so need a row each.
        roles: Each prompt token's index in ``role_names``, or -1.
        slots: Tokens of different prompts that are at the same place in the same span have the same number.
        partners: For the prompt and for the counterfactual, each token's position in the other, or -1.
        targets: The right and the wrong token that is to follow each position of the prompt's row, or -1.
        whole: Whether some answer is scored on more than one token.
        by_role: Whether episodes share a batch only if their roles lie alike.
    """

    role_names: list[str]
    real: Bool[Tensor, "episode position"]
    tokens: Int[Tensor, "episode side branch position"]
    forked: Bool[Tensor, " episode"]
    roles: Int[Tensor, "episode position"]
    slots: Int[Tensor, "episode position"]
    partners: Int[Tensor, "episode side position"]
    targets: Int[Tensor, "episode position 2"]
    whole: bool
    by_role: bool = False

    def __getitem__(self, rows: Tensor) -> "TaskLayout":
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen: dict[str, Any] = {name: part[rows] for name, part in parts.items() if isinstance(part, Tensor)}
        return replace(self, **chosen)

    @property
    def ends(self) -> Int[Tensor, " episode"]:
        """Where each prompt's last token is."""
        return self.mask(LAST).int().argmax(dim=1)

    @property
    def kinds(self) -> Int[Tensor, "episode trait"]:
        """Episodes that are alike in these may share a batch."""
        traits = torch.stack([self.real.sum(dim=1), self.ends, self.forked.long()], dim=1)
        return torch.cat([traits, self.roles], dim=1) if self.by_role else traits

    @property
    def paired_roles(self) -> list[str]:
        """Those that the counterfactuals have too."""
        return [name for name in self.role_names if (self.mask(name) & (self.partners[:, 0] >= 0)).any()]

    @property
    def realigned(self) -> bool:
        """Whether some token's partner lies at another position, or is missing."""
        columns = torch.arange(self.real.shape[1], device=self.real.device)
        return bool(((self.partners != columns) & self.real[:, None]).any())

    def mask(self, role: str) -> Bool[Tensor, "episode position"]:
        if role not in self.role_names:
            raise ProbeError(f"This task has no role {role!r}: use one of {', '.join(map(repr, self.role_names))}.")
        return self.roles == self.role_names.index(role)

    def require_partners(self, where: Bool[Tensor, "episode position"]) -> None:
        if not (where & (self.partners[:, 0] >= 0)).any():
            raise ProbeError(
                "The counterfactuals have nothing in the place of these positions: name roles that both sides have, "
                f"which are {', '.join(map(repr, self.paired_roles))}."
            )

    def require_one_token(self, needer: str) -> None:
        if self.whole:
            raise ProbeError(
                f"{needer} scores one token, and some of this task's answers have several: give task.first_tokens(), "
                "which scores the first token at which the right answer and the wrong one differ."
            )


def moved(x: Tensor, partners: Int[Tensor, "n position"], otherwise: Tensor | int) -> Tensor:
    """``x``, which is ``[n, position, ...]``, with each position taking its partner's entry if it has one."""
    index = partners.view(*partners.shape, *[1] * (x.ndim - 2))
    return torch.where(index >= 0, x.take_along_dim(index.clamp(min=0), dim=1), otherwise)
