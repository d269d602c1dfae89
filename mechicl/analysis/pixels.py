"""Integrated gradients through the ResNet, to the pixels."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

import probes
from mechicl.model.hooked import HookedModel
from probes.checks import check_model, checked_answers
from probes.gradients import convergence, integrate
from probes.metrics import Metric

_BATCH = 8


def attribute_pixels(
    model: HookedModel,
    images: Float[Tensor, "episode 9 row column"],
    labels: Int[Tensor, "episode label"],
    answers: Int[Tensor, "episode 2"],
    *,
    steps: int = 64,
) -> probes.Result:
    """Each pixel's part in the logit difference, on the way from blank paper to the images, with the labels fixed.

    Takes the arguments of ``model.forward_images``. The axes are episode, image, row and column. The baselines are the
    mean ``total`` that an episode's pixels should sum to, and the convergence errors.
    """
    check_model(model)
    images, labels = model.checked_images(images, labels)
    metric, parts = Metric("logit_diff", checked_answers(model, answers, len(images))), []
    for start in range(0, len(images), _BATCH):
        rows = slice(start, start + _BATCH)

        def output(pixels: Tensor, rows: slice = rows) -> Tensor:
            return metric[rows](model.logits_from_stream(model.embed_images(pixels, labels[rows])))

        parts.append(integrate(output, images[rows], torch.ones_like(images[rows]), steps))
    values, errors = (torch.cat(part) for part in zip(*parts, strict=True))
    axes = {
        name: list(range(size)) for name, size in zip(("episode", "image", "row", "column"), values.shape, strict=True)
    }
    total = values.sum() / len(values) - errors.mean()
    return probes.Result.exact("logit difference", axes, values, len(values), total=total, **convergence(errors))
