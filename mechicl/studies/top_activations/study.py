"""What a neuron, a direction or a feature means: the images and the labels that excite it most."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import require_own_model
from mechicl.studies.shared.checks import checked_count
from mechicl.studies.shared.scoring import in_batches
from mechicl.studies.top_activations.result import TopActivations
from mechicl.task.episodes import Episodes
from probes import exact, record

_MOST = 32

Unit = int | Tensor | Callable[[Tensor], Tensor]


@exact
def top_activations(model: HookedModel, episodes: Episodes, hook: str, unit: Unit, top: int = 8) -> TopActivations:
    """The images and the labels at whose positions a neuron, a direction or a feature is most active.

    A token's activation is its mean over the places where the episodes show it.

    Args:
        model: A model from `load` or `train_model`. A shipped one has pictures only if it was loaded with ``data=``.
        episodes: The episodes to search, as `sample_episodes` returns them.
        hook: A hook's name, such as ``blocks.0.mlp.hook_post``. Where it has heads, they lie end to end.
        unit: A neuron's index; a direction, for its dot product with the activation; or a function from activations
            ``[n, width]`` to values ``[n]``, such as one feature of a sparse autoencoder.
        top: The number of images to keep, and of labels, up to 32.

    Returns:
        The `TopActivations`.

    Examples:
        >>> found = mechicl.top_activations(model, episodes, "blocks.0.hook_resid_pre", model.W_U[:, 12_799], top=3)
        >>> len(found.images), len(found.labels)
        (3, 3)
    """
    require_own_model(model)
    if not isinstance(episodes, Episodes):
        raise MechiclError("top_activations needs whole episodes: give what sample_episodes returned.")
    top = checked_count("top", top, most=_MOST)
    tokens = episodes[:].tokens
    layout = model.sampler.layout
    values = in_batches(lambda part: _read(model, part, hook, unit), tokens)
    if not values.isfinite().all():
        raise MechiclError("This unit gives NaN or infinity: make the direction, or the function's values, finite.")
    if values.min() == values.max():
        raise MechiclError(
            f"This unit is {values.max():g} at every position, so nothing excites it: try another, or other episodes."
        )
    images, *of_images = _strongest(tokens[:, ::2], values[:, ::2], top)
    labels, *of_labels = _strongest(tokens[:, 1::2], values[:, 1::2], top)
    owners = labels // layout.labels_per_class

    def described(shown: Tensor, classes: Tensor, means: Tensor, counts: Tensor) -> list[dict[str, Any]]:
        rows = zip(shown.tolist(), classes.tolist(), means.tolist(), counts.tolist(), strict=True)
        return [
            {"token": token, "class": of, "rank": layout.trained - of if of < layout.trained else None}
            | {"activation": mean, "count": count}
            for token, of, mean, count in rows
        ]

    shown = torch.cat([images, model.sampler.starts[owners]])
    return TopActivations(
        hook,
        described(images, model.sampler.classes_of(images), *of_images),
        described(labels, owners, *of_labels),
        model.pixels(shown)[:, 0].cpu() if model.has_pixels else None,
        values.mean().item(),
        values.std().item(),
    )


def _read(model: HookedModel, tokens: Int[Tensor, "n position"], hook: str, unit: Unit) -> Float[Tensor, "n position"]:
    activation = record(model, tokens, [hook])[1][hook]
    if hook.endswith(("hook_pattern", "hook_attn_scores")) or activation.shape[:2] != tokens.shape:
        raise MechiclError(f"{hook} does not hold a vector for each position: use the stream, z or the neurons.")
    rows = activation.reshape(tokens.numel(), -1)
    width = rows.shape[1]
    if callable(unit):
        values = unit(rows)
        if not (isinstance(values, Tensor) and values.shape == (len(rows),)):
            raise MechiclError(f"The function must turn activations [n, {width}] into values [n]: pick one feature.")
    elif isinstance(unit, Tensor) and unit.is_floating_point() and unit.numel() == width:
        values = rows @ unit.flatten().to(rows)
    elif _is_index(unit) and 0 <= int(unit) < width:
        values = rows[:, int(unit)]
    else:
        raise MechiclError(
            f"This unit does not fit {hook}: give an index from 0 to {width - 1}, a direction of {width} floats, or a "
            "function."
        )
    return values.float().view(tokens.shape)


def _is_index(unit: object) -> bool:
    return isinstance(unit, Integral) or (isinstance(unit, Tensor) and not unit.is_floating_point() and not unit.ndim)


def _strongest(
    tokens: Int[Tensor, "n slot"], values: Float[Tensor, "n slot"], top: int
) -> tuple[Int[Tensor, " top"], Float[Tensor, " top"], Int[Tensor, " top"]]:
    """The tokens with the highest means, those means, and their counts."""
    names, index, counts = tokens.flatten().unique(return_inverse=True, return_counts=True)
    means = values.new_zeros(len(names)).index_add(0, index, values.flatten()) / counts
    best = means.topk(min(top, len(names))).indices
    return names[best], means[best], counts[best]
