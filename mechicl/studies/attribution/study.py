"""Splitting the logit difference among a model's parts or its inputs."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

import probes
from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import require_own_model
from mechicl.studies.attribution.result import Attribution
from mechicl.task.episodes import Episodes


def attribute(model: HookedModel, batch: Episodes, by: str, steps: int) -> Attribution:
    """By ``pixel``, ``token`` or ``lens``, or as ``probes.attribute_logits`` splits."""
    if by == "pixel":
        if not model.has_pixels:
            raise MechiclError(f"{model.cfg.model_name} holds embeddings, not pixels: add --data {model.config.data}.")
        images = model.pixels(batch.tokens)
        result = attribute_pixels(model, images, batch.labels, batch.answers, steps=steps)
        return Attribution(result, images, batch.labels)
    if by == "neuron" and model.cfg.attn_only:
        raise MechiclError(f"{model.cfg.model_name} is attention only, so it has no neurons: use --by head.")
    if by == "token":
        return Attribution(probes.attribute_tokens(model, batch.tokens, batch.answers, steps=steps))
    if by == "lens":
        return Attribution(probes.logit_lens(model, batch.tokens, batch.answers))
    return Attribution(probes.attribute_logits(model, batch.tokens, batch.answers, by))


@probes.exact
def attribute_pixels(
    model: HookedModel,
    images: Float[Tensor, "episode slot row column"],
    labels: Int[Tensor, "episode label"],
    answers: Int[Tensor, "episode 2"],
    *,
    steps: int = 64,
) -> probes.Result:
    """Integrated gradients of the logit difference to each pixel, from blank paper, with the labels fixed.

    Args:
        model: A model from `load` or `train_model`.
        images: Pixels ``[episode, slot, row, column]`` in [0, 1], with 1 for white.
        labels: The images' labels, ``[episode, slot]``. The query's may be left out.
        answers: The right label and the wrong one, ``[episode, 2]``.
        steps: The number of points on the path of integration.

    Returns:
        A `probes.Result` with the axes episode, image, row and column, and the baselines of `probes.attribute_tokens`.

    Examples:
        >>> episode = mechicl.make_episode(model, [("ring.png", "ring"), ("bar.png", "bar")] * 4, "bar.png")
        >>> mechicl.attribute_pixels(model, episode.images, episode.labels, episode.answers, steps=8).values.shape
        torch.Size([1, 9, 28, 28])
    """
    require_own_model(model)
    images, labels = model.checked_images(images, labels)

    def logits_of(pixels: Tensor, rows: slice) -> Tensor:
        return model.logits_from_stream(model.embed_images(pixels, labels[rows]), labels=labels[rows])

    axes = "episode", "image", "row", "column"
    return probes.attribute_inputs(model, logits_of, images, torch.ones_like(images), answers, axes, steps=steps)
