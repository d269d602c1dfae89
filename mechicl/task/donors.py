"""The usual keys of causal scrubbing, and episodes among which each key has a donor."""

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.sampler import Sampler

KEYS = ("previous class", "label", "class", "query class", "answer")


def donor_keys(episodes: Episodes, key: str, *, same_position: bool = False) -> Int[Tensor, "episode ..."]:
    """Keys for `probes.scrub`: what a hypothesis says that an activation carries.

    - ``previous class``: at each label, the class of the image before it.
    - ``label``: at each label, that label.
    - ``class``: at each image, the query included, its class.
    - ``query class``: for the whole episode, the query's class.
    - ``answer``: at the query, the right label.

    Other positions get -1, which leaves them as they are. A donor may come from any position with an equal key, so
    these also claim that the position does not matter.

    Args:
        episodes: From `sample_donors`, so that every key has a donor.
        key: One of those above.
        same_position: Whether the activation may carry its position too, so that its donor must be at the same one.
            A token that then has no donor gets -1, and neither the scrub nor its control touches it. More episodes
            leave fewer such tokens.

    Returns:
        Integers ``[episode, position]``, or ``[episode]`` for ``query class``.

    Examples:
        >>> mechicl.donor_keys(episodes, "label")[0, :4] >= 0
        tensor([False,  True, False,  True])
    """
    if not isinstance(episodes, Episodes):
        raise MechiclError("Keys need the classes too: give the whole of what sample_donors returned.")
    if key not in KEYS:
        raise MechiclError(f"There is no key {key!r}: use one of {', '.join(KEYS)}.")
    classes = episodes[:].classes
    labels = episodes[:].labels
    if key == "query class":
        return classes[:, -1]
    intact = torch.full_like(classes, -1)
    at_images = {"class": classes, "answer": torch.cat([intact[:, :-1], labels[:, -1:]], dim=1)}
    at_labels = {"previous class": classes, "label": labels}
    keys = interleave(at_images.get(key, intact), at_labels.get(key, intact))
    return _with_position(keys) if same_position else keys


def _with_position(keys: Int[Tensor, "episode position"]) -> Int[Tensor, "episode position"]:
    width = keys.shape[1]
    placed = keys * width + torch.arange(width, device=keys.device)
    _, group, sizes = placed.unique(return_inverse=True, return_counts=True)
    return placed.where((keys >= 0) & (sizes[group] > 1), -1)


def partners_of(sampler: Sampler, episodes: Episodes, relabel: bool, rng: torch.Generator) -> Episodes:
    """Each episode's classes again, with new images in a new order.

    With ``relabel``, it takes the next episode's labels. A donor of a class then brings another label, and a donor of a
    label another class, so that a scrub can tell the two apart.
    """
    classes = episodes.classes
    labels = episodes.labels
    if relabel:
        labels = episodes.relabelled(episodes.answers.roll(1, dims=0)).labels
    return sampler.shuffled(sampler.images(classes, rng), classes, labels, rng)
