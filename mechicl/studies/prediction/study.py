"""The model's answer to an episode that a user writes down, with their own pictures."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.config import INKS
from mechicl.errors import MechiclError, nearest
from mechicl.model.episode_model import EpisodeModel
from mechicl.runs.version import FORMAT, check_format
from mechicl.task.counterfactuals import Pairs, with_labels_swapped
from mechicl.task.episodes import Episodes
from mechicl.task.images.characters import resize
from mechicl.task.images.decoding import read_picture
from mechicl.text_files import read_toml
from probes import exact

_KEYS = ("context", "query", "answer", "ink", "format")


@dataclass(frozen=True)
class OwnEpisode(Episodes):
    """An episode of your own pictures, and the model's answer to it. The probes take it as a batch of one.

    Attributes:
        tokens: As in `Episodes`.
        classes: The same as ``labels``, since each label counts as a class.
        labels: As in `Episodes`.
        images: The pictures as the model saw them, ``[1, slot, size, size]``.
        ids: The model's output for each label as you wrote it.
        probabilities: The probability that the model gives each of those labels.
        prediction: The likeliest of them.
        top: The likeliest of all outputs, in the context or not.
        has_answer: Whether you gave the right label. If not, the last of ``labels`` is the prediction.

    Examples:
        >>> episode = mechicl.make_episode(model, [("ring.png", "ring"), ("bar.png", "bar")] * 4, "bar.png")
        >>> probes.logit_lens(model, episode.tokens, episode.answers).episodes
        1
    """

    images: Float[Tensor, "episode slot size size"]
    ids: dict[str | int, int]
    probabilities: dict[str | int, float]
    prediction: str | int
    top: int
    has_answer: bool

    @property
    def pairs(self) -> Pairs:
        """The episode, and its counterfactual in which the right label and the wrong one have changed places."""
        return with_labels_swapped(self)


@exact
def make_episode(
    model: EpisodeModel, context: Sequence[Any], query: Any, answer: str | int | None = None, *, ink: str | None = None
) -> OwnEpisode:
    """Makes an episode of your own pictures, and has the model answer it.

    Args:
        model: A model from `load` or `train_model`.
        context: As many ``(image, label)`` pairs as the model takes. An image is a file's path, a Pillow image, or a
            grey array in [0, 1] or of bytes. A label is one of the model's outputs, or a name, which gets an output of
            middle rank.
        query: The image whose label is asked for.
        answer: The label that the probes take as right. By default, the model's own prediction.
        ink: As for ``--ink``. By default, the model's own setting.

    Returns:
        An `OwnEpisode`.

    Examples:
        >>> episode = mechicl.make_episode(model, [("ring.png", "ring"), ("bar.png", "bar")] * 4, "bar.png")
        >>> episode.prediction
        'bar'
    """
    if not isinstance(model, EpisodeModel):
        raise MechiclError(f"An episode is made for a model, not for {model!r}: open one with mechicl.load.")
    if (ink := ink or model.config.ink) not in INKS:
        raise MechiclError(f"ink {ink!r} is unknown: use one of {', '.join(INKS)}.")
    pictures, written = zip(*_checked_pairs(context, model.config.pairs), strict=True)
    ids = _label_ids(model, written)
    if answer is not None and answer not in list(ids):
        raise MechiclError(f"The answer {answer!r} is not a label of the context: use one of {list(ids)}.")
    size = model.config.image_size
    sized = [resize(read_picture(picture, ink)[None].float(), size) for picture in (*pictures, query)]
    images = torch.cat(sized)[None].round() / 255
    shown = [ids[label] for label in written]
    tokens = model.tokenize(images, [shown])
    logits = model.query_logits(tokens)[0].float()
    prediction = max(ids, key=lambda label: logits[ids[label]].item())
    labels = tokens.new_tensor([[*shown, ids[prediction if answer is None else answer]]])
    probabilities = {label: logits.softmax(dim=0)[output].item() for label, output in ids.items()}
    top = int(logits.argmax())
    return OwnEpisode(tokens, labels, labels, images, ids, probabilities, prediction, top, answer is not None)


def read_episode(model: EpisodeModel, path: str | os.PathLike[str]) -> OwnEpisode:
    """`make_episode`, from a file.

    Args:
        model: A model from `load` or `train_model`.
        path: A TOML file with the arguments of `make_episode`. Its pictures' paths count from its own folder.

    Returns:
        An `OwnEpisode`.

    Examples:
        >>> mechicl.read_episode(model, "episode.toml").prediction
        'bar'
    """
    content = read_toml(path := Path(path).expanduser())
    try:
        for key in content.keys() - _KEYS:
            raise MechiclError(f"There is no key {key!r}: the nearest is {nearest(key, _KEYS)!r}.")
        if isinstance(version := content.get("format", FORMAT), int):
            check_format(version, path)
        if "context" not in content or "query" not in content:
            raise MechiclError('An episode needs query = "image.png" and context = [["image.png", "label"], ...].')

        def located(image: Any) -> Path:
            if not isinstance(image, str):
                raise MechiclError(f"{image!r} is not a picture's path: write the path first, in quotes.")
            return path.parent / Path(image).expanduser()

        pairs = _checked_pairs(content["context"], model.config.pairs)
        context = [(located(image), label) for image, label in pairs]
        query = located(content["query"])
        ink = content.get("ink")
        return make_episode(model, context, query, content.get("answer"), ink=ink)
    except MechiclError as error:
        raise MechiclError(f"In {path}: {error}") from error


def _checked_pairs(context: Any, count: int) -> list[tuple[Any, str | int]]:
    try:
        context = list(context)
        if any(isinstance(pair, dict | str) for pair in context):
            raise TypeError
        pairs = [(image, label.item() if isinstance(label, Tensor) else label) for image, label in context]
    except (TypeError, ValueError, RuntimeError) as error:
        raise MechiclError("The context must be a list of pairs, each an image and then its label.") from error
    if len(pairs) != count:
        raise MechiclError(f"The context has {len(pairs)} pairs, and the model takes {count}: a picture may repeat.")
    for _, label in pairs:
        if isinstance(label, bool) or not isinstance(label, str | Integral):
            raise MechiclError(f"{label!r} is not a label: give a name or a whole number, after the image.")
    return [(image, label if isinstance(label, str) else int(label)) for image, label in pairs]


def _label_ids(model: EpisodeModel, labels: Sequence[str | int]) -> dict[str | int, int]:
    """Names go to outputs spread over the middle ranks, where the copy works best. Adjacent ones can be near twins."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < 2:
        raise MechiclError("The context shows one label only, which leaves nothing to choose: use two or more.")
    if not any(isinstance(label, str) for label in distinct):
        return {label: int(label) for label in distinct}
    if not all(isinstance(label, str) for label in distinct):
        raise MechiclError("The labels mix names and numbers: use one kind, and put a name such as '3' in quotes.")
    band = range(model.cfg.d_vocab)
    if model.data_fingerprint:
        layout = model.sampler.layout
        band = middle if len(middle := layout.labels_at(layout.middle_ranks())) >= len(distinct) else band
    if len(band) < len(distinct):
        raise MechiclError(f"The context has {len(distinct)} labels, and the model only {len(band)}: use fewer.")
    # In alphabetical order, so that reordering the context does not change which outputs are used.
    return {name: band[index * len(band) // len(distinct)] for index, name in enumerate(sorted(distinct))}
