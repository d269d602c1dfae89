"""What the page says of each head, and what it means to switch one off."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.studies.failure.result import Explanation
from mechicl.studies.shared.heads import EFFECT_EPISODES, head_scores, head_strengths
from mechicl.studies.shared.scoring import Edit
from mechicl.task.episodes import Episodes
from probes import record


@dataclass(frozen=True)
class Head:
    """``roles`` holds its score on each pattern that it has. Without ICL, no head has a ``strength``."""

    name: str
    layer: int
    index: int
    roles: dict[str, float]
    strength: float | None


def describe_heads(model: HookedModel, explanation: Explanation, episodes: Episodes) -> list[Head]:
    """Their roles are the explanation's, so that the switches and the diagram name the same heads."""
    named = {
        "previous-token": explanation.previous_token_heads,
        "same-class": explanation.same_class_heads,
        "induction": explanation.induction_heads,
    }
    scores = {each: head_scores(model, episodes, each).select(measure="score").values.flatten() for each in named}
    strengths = head_strengths(model, episodes[:EFFECT_EPISODES]).values.flatten().tolist()
    heads = []
    for number, (name, strength) in enumerate(zip(model.all_head_labels(), strengths, strict=True)):
        roles = {role: scores[role][number].item() for role, names in named.items() if name in names}
        layer, index = divmod(number, model.cfg.n_heads)
        heads.append(Head(name, layer, index, roles, None if math.isnan(strength) else strength))
    return heads


def mean_outputs(model: HookedModel, episodes: Episodes) -> Float[Tensor, "layer position head d_head"]:
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.cfg.n_layers)]
    _, cache = record(model, episodes.tokens, names)
    return torch.stack([cache[name].mean(dim=0) for name in names])


def switched_off(head: Head, means: Float[Tensor, "layer position head d_head"]) -> Edit:
    """Mean ablation. Zeros would also remove a constant that later layers rely on, and so harm almost any head."""

    def ablate(z: Tensor) -> Tensor:
        z = z.clone()
        z[:, :, head.index] = means[head.layer, :, head.index]
        return z

    return f"blocks.{head.layer}.attn.hook_z", ablate
