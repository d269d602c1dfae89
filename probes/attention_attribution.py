"""Why a head attends where it does: its score, split among what wrote to the query's stream and to the key's.

With the norms' scales held at their real values, a query and a key are sums over those sources. So their product is a
sum over pairs of sources (Elhage et al., 2021).
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float, Integer
from torch import Tensor

from probes.core.averaging import Measured, average
from probes.core.checks import Model, ProbeError, check_choice, check_precision, describe, holds, is_integer
from probes.core.head_inputs import HeadInputs
from probes.core.model_facts import visible_keys
from probes.core.modes import probe
from probes.core.prompts import Batch, Mask, Prompts, as_mask
from probes.core.result import Result
from probes.core.sites import parse_components

Place = int | str | Iterable[int] | Tensor
"""A position for all episodes, one for each, a mask, or a task's role."""

_AXES = {"pair": ("query_source", "key_source"), "query": ("query_source",), "key": ("key_source",)}


@probe
def attribute_attention(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    head: str,
    query: Place = -1,
    key: Place | None = None,
    *,
    against: Place | None = None,
    by: str = "pair",
    groups: str | Mapping[str, str | Iterable[str]] | None = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """A head's attention score, split exactly into pairs of a source of its query and a source of its key.

    The sources are the token's ``embedding``, its ``position`` if positions are added to it, each earlier head and MLP,
    and the ``biases``. The softmax cannot see what all keys' scores share, so a large term may explain nothing. Give
    ``against`` to take that part away. Where scores have a soft cap, as in Gemma 2, these are the scores before it.

    Args:
        head: Its name, such as ``L5H6``.
        query: The position that attends, of which -1 is the last real token; or one for each episode.
        key: The position attended to, or one for each episode. For the mean over several, give a boolean mask,
            ``[position]`` or ``[episode, position]``.
        against: Another key or mask. The result is then the first key's score less this one's. Between two single
            keys, that is the logarithm of the ratio of their attention.
        by: ``pair`` keeps both axes. ``query`` and ``key`` keep that side's, and sum over the other.
        groups: ``layer`` sums each layer's heads. A dictionary sums the sources that it lists under each name, and all
            others under ``rest``.

    Returns:
        A `Result` with the axes query_source and key_source. Its values sum to the baseline ``total``. The baseline
        ``attention`` is the attention to the key, or the sum over its mask.

    Examples:
        >>> result = probes.attribute_attention(model, episodes.tokens, "L1H0", query=-1, key=7, against=5)
        >>> list(result.axes), torch.allclose(result.values.sum(), result.baselines["total"], atol=1e-4)
        (['query_source', 'key_source'], True)
    """
    prompts = Prompts(model, tokens, attention_mask)
    check_precision(model)
    check_choice("split", by, _AXES)
    components = parse_components(model, head)
    if len(components) != 1 or components[0].site != "z" or components[0].unit is None:
        raise ProbeError(f"{head!r} is not one head: name one, such as L1H0.")
    if key is None:
        raise ProbeError("A score belongs to a query and a key: give key=, the position that is attended to.")
    inputs = HeadInputs(model, components[0].layer, components[0].unit)
    queries = _weights(prompts, query, "query")
    if not holds(queries.amax(dim=1) == 1):
        raise ProbeError("query marks several positions of an episode: give one for all episodes, or one for each.")
    keys = _weights(prompts, key, "key")
    others = torch.zeros_like(keys) if against is None else _weights(prompts, against, "against")
    names, members = _grouped(inputs.sources, groups)

    def attribute(batch: Batch) -> Measured:
        places = batch.of(queries).argmax(dim=1)
        split = inputs.split(batch.tokens, places)
        marked = batch.of(keys) > 0
        _require_visible(model, batch, inputs.layer, places, (marked | (batch.of(others) > 0)) & (split.attention == 0))
        weights = batch.of(keys - others).to(split.keys)
        sums = members.to(split.keys)
        query_parts = einsum(sums, split.query, "group source, n source d -> n group d")
        key_parts = sums @ einsum(weights, split.keys, "n position, n position source d -> n source d")
        pairs = einsum(query_parts, key_parts, "n left d, n right d -> left right n")
        values = pairs if by == "pair" else pairs.sum(dim=1 if by == "query" else 0)
        return values, {
            "total": (split.scores * weights).sum(dim=1),
            "attention": (split.attention * marked).sum(dim=1),
        }

    quantity = "attention score" if against is None else "difference of attention scores"
    axes = dict.fromkeys(_AXES[by], names)
    return average(prompts, attribute, quantity, axes, batch_size=batch_size, keep_episodes=keep_episodes)


def _weights(prompts: Prompts, place: Any, name: str) -> Float[Tensor, "episode position"]:
    """Each episode's weights sum to 1, and lie evenly on the positions that ``place`` marks."""
    if isinstance(place, str) and prompts.layout:
        place = prompts.positions(place)
    try:
        given = torch.as_tensor(place, device=prompts.tokens.device)
    except (TypeError, ValueError, RuntimeError):
        given = torch.zeros(0)
    if is_integer(given) and given.shape == (len(prompts),) and as_mask(given, prompts.width) is not None:
        raise ProbeError(
            f"{name} could be a mask or a position for each episode: give a boolean mask, [position] for all episodes "
            "or [episode, position]."
        )
    if is_integer(given) and given.shape in ((), (len(prompts),)):
        columns = given.long().expand(len(prompts))[:, None]
        ahead = torch.arange(prompts.width, device=columns.device) == columns
        mask = torch.where(columns < 0, prompts.to_end == -1 - columns, ahead) & prompts.real
    elif as_mask(given, prompts.width) is not None:
        mask = prompts.positions(given, name)
    else:
        raise ProbeError(
            f"{name} is {describe(given if given.numel() else place)}: give one position, one for each of the "
            f"{len(prompts)} episodes, or a boolean mask."
        )
    if not holds(filled := mask.any(dim=1)):
        raise ProbeError(
            f"{name} marks no real token of episode {int(filled.int().argmin())}: use positions 0 to "
            f"{prompts.width - 1} that are not padding, or count back from -1."
        )
    return mask / mask.sum(dim=1, keepdim=True)


def _require_visible(model: Model, batch: Batch, layer: int, queries: Tensor, unattended: Tensor) -> None:
    """A key without any attention is either masked or merely far behind."""
    if holds(~unattended):
        return
    hidden = unattended & ~visible_keys(model, batch.tokens)[layer][queries]
    if not holds(~hidden):
        row, key = hidden.nonzero()[0].tolist()
        raise ProbeError(
            f"Position {batch.columns[queries[row]]} cannot see position {batch.columns[key]}, so that pair has no "
            "score: give a key that is not after its query, nor outside the head's window."
        )


def _grouped(sources: list[str], groups: Any) -> tuple[list[str], Float[Tensor, "group source"]]:
    if isinstance(groups, Mapping):
        homes = _homes(sources, groups)
        homes = {source: homes.get(source, "rest") for source in [*homes, *sources]}
    elif groups is None:
        homes = {source: source for source in sources}
    else:
        check_choice("grouping", groups, ["layer"])
        homes = {source: f"{source.partition('H')[0]} heads" if "H" in source else source for source in sources}
    names = list(dict.fromkeys(homes.values()))
    return names, torch.tensor([[float(homes[source] == name) for source in sources] for name in names])


def _homes(sources: list[str], groups: Mapping[str, Any]) -> dict[str, str]:
    homes: dict[str, str] = {}
    for name, members in groups.items():
        for source in members if isinstance(members, Iterable) and not isinstance(members, str) else [members]:
            if source not in sources:
                raise ProbeError(
                    f"{source!r}, in the group {name!r}, is no source of this head: name embedding, biases, or a head "
                    "or MLP of an earlier layer."
                )
            if homes.setdefault(source, name) != name:
                raise ProbeError(f"{source} is in two groups, {homes[source]!r} and {name!r}: put it in one.")
    return homes
