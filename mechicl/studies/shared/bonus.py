"""The control of every intervention and repair: a flat bonus to the context's labels, which knows no cause."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.studies.shared.scoring import Logits, Scored


def with_bonus(logits: Logits, tokens: Int[Tensor, "n position"], bonus: float) -> Logits:
    """Each label gains ``bonus`` logits for each time that the context shows it."""
    return logits.scatter_add(1, tokens[:, 1::2], logits.new_full(tokens[:, 1::2].shape, bonus))


def tolerance(scored: Scored) -> Float[Tensor, " n"]:
    """The bonus at which a label of the context overtakes the model's answer."""
    context = scored.episodes.labels[:, :-1]
    showings = (context[:, :, None] == context[:, None]).sum(dim=2)
    best = torch.maximum(scored.own_logits.amax(dim=1), scored.rival_logit)
    return ((best[:, None] - scored.own_logits[:, :-1]) / showings).amin(dim=1)
