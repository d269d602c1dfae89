"""What each head attends to, in terms of classes.

The query is a different picture from its matches, so TransformerLens's token-equality detectors see nothing here.
"""

from collections.abc import Iterable
from contextlib import suppress

import torch

import probes
from mechicl.errors import MechiclError
from mechicl.model.clamps import Clamping
from mechicl.model.hooked import HookedModel
from mechicl.task.counterfactuals import with_labels_swapped
from mechicl.task.episodes import Episodes
from mechicl.task.patterns import PATTERNS, pattern_masks

ROLE_THRESHOLD = 0.1
"""The score from which a head is said to have a pattern. Untrained heads stay well below it."""
STRENGTH_THRESHOLD = 0.01
"""The strength that an induction head needs too. Many later heads follow the first ones' gaze, and change nothing."""
EFFECT_EPISODES = 64
"""The first of the episodes, on which that is judged. A strength takes a run for each head, and a score one for all."""


def head_scores(model: HookedModel, episodes: Episodes, pattern: str) -> probes.Result:
    """`probes.attention_scores` for a pattern that is defined by the images' classes.

    Args:
        model: A model from `load` or `train_model`.
        episodes: ICL episodes, as `sample_episodes` returns them.
        pattern: ``previous-token``, ``same-class`` or ``induction``.

    Returns:
        A `probes.Result` with the axes measure, layer and head.

    Examples:
        >>> result = mechicl.head_scores(model, episodes, "induction")
        >>> list(result.axes)
        ['measure', 'layer', 'head']
    """
    if not isinstance(episodes, Episodes):
        raise MechiclError("Scoring heads needs the classes too: give the whole of what sample_episodes returned.")
    if pattern not in PATTERNS:
        raise MechiclError(f"There is no pattern {pattern!r}: use one of {', '.join(PATTERNS)}.")
    return probes.attention_scores(model, episodes[:].tokens, *pattern_masks(episodes[:], pattern))


def ranked_heads(scores: probes.Result, threshold: float = ROLE_THRESHOLD) -> list[str]:
    """The heads whose score reaches the threshold, best first."""
    frame = scores.select(measure="score").to_frame().sort_values("value", ascending=False, kind="stable")
    return [f"L{row.layer}H{row.head}" for row in frame.itertuples() if row.value >= threshold]


def head_strengths(model: HookedModel, episodes: Episodes, layers: Iterable[int] | int | None = None) -> probes.Result:
    """The share of the logit difference that each head's output recovers alone, when the two labels change places.

    It is NaN if that swap has no clear effect. Under the ``copy`` clamp it is 1 for the head that the logits follow.

    Args:
        model: A model from `load` or `train_model`.
        episodes: ICL episodes, as `sample_episodes` returns them.
        layers: The layers to measure. By default, all.

    Returns:
        A `probes.Result` with the axes layer and head.

    Examples:
        >>> round(mechicl.head_strengths(model, episodes, layers=1).values.sum().item())
        1
    """
    if not isinstance(episodes, Episodes):
        raise MechiclError("A strength needs the labels too: give the whole of what sample_episodes returned.")
    pairs = with_labels_swapped(episodes[:])
    copy = Clamping(model.config.clamps).copy
    if copy is None:
        with suppress(probes.NoGap):
            return probes.patch_activations(model, *pairs.arguments, "z", layers=layers, normalize=True)
    axes = probes.patch_activations(model, *pairs[0].arguments, "z", layers=layers).axes
    values = torch.full([len(axes["layer"]), len(axes["head"])], torch.nan if copy is None else 0.0)
    if copy is not None and copy.layer in axes["layer"]:
        values[axes["layer"].index(copy.layer), copy.head] = 1
    return probes.Result.exact("share of the logit difference recovered", axes, values, len(episodes))


def has_role(pattern: str, score: float, strength: float) -> bool:
    return score >= ROLE_THRESHOLD and (pattern != "induction" or strength >= STRENGTH_THRESHOLD)


def induction_heads(model: HookedModel, episodes: Episodes) -> dict[str, float]:
    """The strength of each head that has the induction pattern and an effect, best score first."""
    scores = head_scores(model, episodes, "induction")
    attending = ranked_heads(scores)
    if not attending:
        return {}
    found = head_strengths(model, episodes[:EFFECT_EPISODES], {place_of(head)[0] for head in attending})
    strengths = {head: of_head(found, head).values.item() for head in attending}
    return {head: strength for head, strength in strengths.items() if strength >= STRENGTH_THRESHOLD}


def head_roles(model: HookedModel, episodes: Episodes) -> dict[str, list[str]]:
    """The heads that score 0.1 or more on each of the patterns of `head_scores`.

    An induction head must also have an effect: 0.01 or more in `head_strengths`, on the first 64 of the episodes.

    Args:
        model: A model from `load` or `train_model`.
        episodes: ICL episodes, as `sample_episodes` returns them.

    Returns:
        For each pattern, the heads' names, best score first.

    Examples:
        >>> mechicl.head_roles(model, episodes)["induction"][0][:2]
        'L1'
    """
    others = [pattern for pattern in PATTERNS if pattern != "induction"]
    roles = {pattern: ranked_heads(head_scores(model, episodes, pattern)) for pattern in others}
    return roles | {"induction": list(induction_heads(model, episodes))}


def of_head(result: probes.Result, name: str) -> probes.Result:
    layer, head = place_of(name)
    return result.select(layer=layer, head=head)


def place_of(name: str) -> tuple[int, int]:
    layer, head = name.removeprefix("L").split("H")
    return int(layer), int(head)
