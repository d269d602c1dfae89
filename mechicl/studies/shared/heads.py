"""What each head attends to, in terms of classes.

The query is a different picture from its matches, so TransformerLens's token-equality detectors see nothing here.
"""

import probes
from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.task.episodes import Episodes
from mechicl.task.patterns import PATTERNS, pattern_masks

ROLE_THRESHOLD = 0.1
"""The score from which a head is said to have a pattern. Untrained heads stay well below it."""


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


def head_roles(model: HookedModel, episodes: Episodes) -> dict[str, list[str]]:
    """The heads that score 0.1 or more on each of the patterns of `head_scores`.

    Args:
        model: A model from `load` or `train_model`.
        episodes: ICL episodes, as `sample_episodes` returns them.

    Returns:
        For each pattern, the heads' names, best first.

    Examples:
        >>> mechicl.head_roles(model, episodes)["induction"][0][:2]
        'L1'
    """
    return {pattern: ranked_heads(head_scores(model, episodes, pattern)) for pattern in PATTERNS}


def of_head(result: probes.Result, name: str) -> probes.Result:
    layer, head = name.removeprefix("L").split("H")
    return result.select(layer=int(layer), head=int(head))
