"""Where the heads of an induction circuit look, as masks over an episode's positions."""

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.task.episodes import POSITIONS, Episodes

PATTERNS = {
    "previous-token": "from a label to the image just before it, among earlier images",
    "same-class": "from the query to the images of its class, among the context's images",
    "induction": "from the query to the labels of the images of its class, among all labels",
}


def position_groups(
    device: torch.device | str = "cpu", length: int = POSITIONS
) -> dict[str, Bool[Tensor, " position"]]:
    position = torch.arange(length, device=device)
    query = position == length - 1
    label = position % 2 == 1
    return {"image": ~label & ~query, "label": label, "query": query}


def pattern_masks(
    episodes: Episodes, pattern: str
) -> tuple[Bool[Tensor, "*episode query key"], Bool[Tensor, "query key"]]:
    """The targets and the candidates of one of ``PATTERNS``. The tokens may be just the start of their episodes."""
    tokens = episodes.tokens
    length = episodes.tokens.shape[1]
    slots = (length + 1) // 2
    whole = length % 2 == 1 and length > 1 and slots <= episodes.classes.shape[1]
    if not whole or not (tokens.is_meta or tokens[:, 1::2].equal(episodes.labels[:, : slots - 1])):
        raise MechiclError("An episode is image-label pairs and then a query: cut tokens, classes and labels alike.")
    image, label, query = position_groups(tokens.device, length).values()
    if pattern == "previous-token":
        position = torch.arange(length, device=label.device)
        return label[:, None] & (position[:, None] - 1 == position), label[:, None] & image
    matches = (episodes.classes == episodes.classes[:, slots - 1, None]).repeat_interleave(2, dim=1)[:, :length]
    candidates = query[:, None] & {"same-class": image, "induction": label}[pattern]
    return candidates & matches[:, None], candidates


def pattern_score(
    attention: Float[Tensor, "episode *head query key"], episodes: Episodes, pattern: str
) -> Float[Tensor, "episode *head"]:
    """For ICL episodes: 0 where a head cannot tell the targets from other candidates, and 1 where it sees only them.

    This is the score of ``probes.attention_scores``, for attention that is already at hand.
    """
    targets, candidates = (mask.tril().expand(len(episodes), -1, -1) for mask in pattern_masks(episodes, pattern))
    share = targets.sum(dim=-1, keepdim=True) / candidates.sum(dim=-1, keepdim=True).clamp(min=1)
    counted = (share > 0) & (share < 1)
    excess = (targets.float() - candidates * share) / (1 - share).clamp(min=1e-6)
    weights = excess * counted / counted.sum(dim=1, keepdim=True)
    return einsum(weights.to(attention), attention, "episode query key, episode ... query key -> episode ...")
