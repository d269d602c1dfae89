"""A batch of episodes."""

from dataclasses import dataclass, fields

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.config import Config
from mechicl.errors import MechiclError

POSITIONS = Config().positions
"""Of the paper's episodes. A model's own number is ``model.cfg.n_ctx``."""


@dataclass(frozen=True)
class Episodes:
    """A batch of episodes. ``batch[0]`` is one, without the first dimension, and ``batch[:8]`` a smaller batch.

    Attributes:
        tokens: Image, label, ..., image, label, query image, as ``[episode, position]``. A label's token is its output
            id, and the images' tokens follow the labels'.
        classes: Each image's class, ``[episode, slot]``, with the query's last.
        labels: Each image's label, ``[episode, slot]``, with the answer last.

    Examples:
        >>> episodes.tokens.shape, episodes[:4].answers.shape
        (torch.Size([16, 17]), torch.Size([4, 2]))
    """

    tokens: Int[Tensor, "*episode position"]
    classes: Int[Tensor, "*episode slot"]
    labels: Int[Tensor, "*episode slot"]

    @classmethod
    def join(cls, parts: list["Episodes"]) -> "Episodes":
        """One batch of all these, in order."""
        return Episodes(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(Episodes)))

    def __len__(self) -> int:
        return len(torch.atleast_2d(self.tokens))

    def __getitem__(self, rows: int | slice | list[int] | Tensor) -> "Episodes":
        return Episodes(*(torch.atleast_2d(part)[rows] for part in (self.tokens, self.classes, self.labels)))

    def split(self, size: int) -> list["Episodes"]:
        """Batches of at most ``size`` episodes."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    @property
    def answers(self) -> Int[Tensor, "*episode 2"]:
        """The right label, and the first other label of the context: in an ICL episode, the only other one."""
        right = self.labels[..., -1:]
        context = self.labels[..., :-1]
        differs = context != right
        if not differs.is_meta and not differs.any(dim=-1).all():
            raise MechiclError("Some of these episodes show one label only, so have no wrong one: use 'icl' episodes.")
        return torch.cat([right, context.gather(-1, differs.int().argmax(dim=-1, keepdim=True))], dim=-1)

    def relabelled(self, answers: Int[Tensor, "*episode 2"]) -> "Episodes":
        """The same ICL episodes with a new right label and a new wrong one."""
        labels = torch.where(self.classes == self.classes[..., -1:], answers[..., :1], answers[..., 1:])
        tokens = self.tokens.clone()
        tokens[..., 1::2] = labels[..., :-1]
        return Episodes(tokens, self.classes, labels)


def interleave(images: Tensor, labels: Tensor) -> Tensor:
    """Images and their labels in turn, whether ids or vectors. The last image's label, if given, is left out."""
    pairs = torch.stack([images[:, :-1], labels[:, : images.shape[1] - 1]], dim=2).flatten(1, 2)
    return torch.cat([pairs, images[:, -1:]], dim=1)
