"""Which labels win in place of the right one, what they resemble, and which components raise them."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.seeds import stream
from mechicl.studies.failure.names import Component, Sum
from mechicl.studies.shared.reference import Reference, once
from mechicl.task.episodes import Episodes, interleave
from probes import logit_parts

_IMAGES_PER_CLASS = 4


def component_of(reference: Reference, component: str) -> Component:
    if component in reference.induction_heads:
        return Component.INDUCTION_HEADS
    if component.startswith("L"):
        return Component.MLPS if component.endswith("MLP") else Component.OTHER_HEADS
    return Component.EMBEDDINGS if component == "embedding" else Component.BIASES


def direct_logits(
    reference: Reference, tokens: Int[Tensor, "n pos"], answers: Int[Tensor, "n answer"]
) -> dict[str, Float[Tensor, " n"]]:
    """A logit less the trained labels' mean, or the first answer's less the second's, split exactly among each
    `Component`, with the total."""
    names, parts, total = logit_parts(reference.model, tokens, answers, mean_of=slice(reference.layout.trained_labels))
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(total))
    for name, part in zip(names, parts, strict=True):
        sums[component_of(reference, name)] += part
    return {**{group: sums[group] for group in Component}, Sum.TOTAL: total}


def with_own_images(reference: Reference, episodes: Episodes) -> Int[Tensor, "n position"]:
    """The episodes with each label's own class in place of the unseen one."""
    classes = episodes.labels // reference.layout.labels_per_class
    images = reference.model.sampler.images(classes, stream(reference.seed, "own images", device=classes.device))
    return interleave(images, episodes.labels)


@once
def class_means(reference: Reference) -> Float[Tensor, "trained_class d_model"]:
    """The mean embedding of a few images of each training class."""
    sampler = reference.model.sampler
    starts, counts = (part[: reference.layout.trained, None] for part in (sampler.starts, sampler.counts))
    tokens = starts + torch.arange(_IMAGES_PER_CLASS, device=starts.device) % counts
    return reference.model.token_vectors(tokens).mean(dim=1)


def likeness(reference: Reference, episodes: Episodes, winners: Int[Tensor, " n"]) -> dict[str, Float[Tensor, " n"]]:
    """The share of trained classes that look less like the query than the winner's does, and of trained labels whose
    output weights are less like the right label's."""
    model = reference.model
    layout = reference.layout
    winners = winners.clamp(max=layout.trained_labels - 1)[:, None]
    means = class_means(reference)
    queries = model.token_vectors(episodes.tokens[:, -1])
    images = F.normalize(queries - means.mean(dim=0), dim=1) @ F.normalize(means - means.mean(dim=0), dim=1).T
    columns = F.normalize(model.W_U, dim=0)
    labels = columns.T[episodes.labels[:, -1]] @ columns[:, : layout.trained_labels]
    return {
        "image": (images < images.gather(1, winners // layout.labels_per_class)).float().mean(dim=1),
        "label": (labels < labels.gather(1, winners)).float().mean(dim=1),
    }
