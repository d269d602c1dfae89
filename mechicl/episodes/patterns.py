"""Where the heads of an induction circuit look, as masks over an episode's positions."""

import torch
from jaxtyping import Bool
from torch import Tensor

from mechicl.episodes.batch import POSITIONS, Episodes

PATTERNS = {
    "previous-token": "from a label to the image just before it, among earlier images",
    "same-class": "from the query to the images of its class, among the context's images",
    "induction": "from the query to the labels of the images of its class, among all labels",
}


def position_groups(device: torch.device | str = "cpu") -> dict[str, Bool[Tensor, " position"]]:
    position = torch.arange(POSITIONS, device=device)
    query, label = position == POSITIONS - 1, position % 2 == 1
    return {"image": ~label & ~query, "label": label, "query": query}


def pattern_masks(
    episodes: Episodes, pattern: str
) -> tuple[Bool[Tensor, "*episode query key"], Bool[Tensor, "query key"]]:
    """The targets and the candidates of one of ``PATTERNS``."""
    image, label, query = position_groups(episodes.tokens.device).values()
    if pattern == "previous-token":
        position = torch.arange(POSITIONS, device=label.device)
        return label[:, None] & (position[:, None] - 1 == position), label[:, None] & image
    matches = (episodes.classes == episodes.classes[:, -1:]).repeat_interleave(2, dim=1)[:, :POSITIONS]
    candidates = query[:, None] & {"same-class": image, "induction": label}[pattern]
    return candidates & matches[:, None], candidates
