"""Where an episode shows its labels."""

from jaxtyping import Bool, Int
from torch import Tensor

from mechicl.task.episodes import Episodes


def right_places(episodes: Episodes) -> Bool[Tensor, "n position"]:
    """Where the context shows the right label."""
    return episodes.tokens == episodes.labels[:, -1:]


def first_showings(context: Int[Tensor, "n pair"]) -> Int[Tensor, "n pair"]:
    """For each pair, the first that has its label. Equal labels thus get equal stand-ins."""
    return (context[:, :, None] == context[:, None]).int().argmax(dim=2)
