"""How much each head attends to chosen positions."""

from dataclasses import replace

import torch
from einops import einsum
from jaxtyping import Bool, Integer
from torch import Tensor

from probes.core.checks import Model, ProbeError, holds
from probes.core.model_facts import visible_keys
from probes.core.modes import probe
from probes.core.moments import Mean, at_least_float32
from probes.core.progress import progress
from probes.core.prompts import Mask, Prompts
from probes.core.result import Result
from probes.core.running import watch
from probes.core.sites import SITES


@probe
def attention_scores(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    targets: Bool[Tensor, "... query key"],
    candidates: Bool[Tensor, "... query key"] | None = None,
    *,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """Each head's attention to some target positions, against that of a head which cannot tell them from other
    candidates.

    A query counts if some but not all of its candidates are targets, and an episode counts if one of its queries does.
    Any other is NaN in ``per_episode``. A key that a layer's mask hides, as a local window does, is no candidate in
    that layer. If attention runs both ways, later positions are candidates too.

    Args:
        model: A model with TransformerLens's names, in evaluation mode.
        tokens: The prompts, ``[episode, position]``.
        targets: A mask ``[query, key]``, or one for each episode.
        candidates: A mask that includes the targets. By default, every position that the query can see.
        batch_size: Episodes to run at once. By default, as many as suit the device.
        attention_mask: 1 for a real token and 0 for padding, on either side.
        keep_episodes: Whether to keep each episode's values, in ``per_episode``.

    Returns:
        A `Result` with the axes measure, layer and head. The measure ``attention`` is the head's attention to the
        targets, and ``chance`` is what they would get if its attention to the candidates were even. ``score`` is the
        excess over chance, scaled so that attending to the targets alone gives 1.

    Examples:
        >>> previous = torch.eye(17, dtype=torch.bool).roll(-1, dims=1).tril()
        >>> probes.attention_scores(model, episodes.tokens, previous).select(measure="score").values.shape
        torch.Size([2, 8])
    """
    prompts = Prompts(model, tokens, attention_mask)
    visible = prompts.real[:, :, None] & prompts.real[:, None]
    longest = max(prompts.batches(batch_size), key=lambda batch: len(batch.columns))
    if holds(~visible_keys(model, longest.of(prompts.tokens)).triu(1)):
        visible = visible.tril()
    targets = _checked_mask(targets, visible)
    candidates = _checked_mask(visible if candidates is None else candidates, visible)
    if not holds(candidates | ~targets):
        raise ProbeError("Some targets are not candidates: the candidates must include them.")
    share = targets.sum(dim=-1) / candidates.sum(dim=-1).clamp(min=1)
    counted = (share > 0) & (share < 1)
    if not holds((kept := counted.any(dim=1)).any()):
        raise ProbeError("No query can see both a target and another candidate: check the masks, indexed [query, key].")
    if not holds(kept):
        prompts = Prompts(model, prompts.tokens[kept], prompts.real[kept])
        targets, candidates, counted = (x[kept] for x in (targets, candidates, counted))
    weights = counted / counted.sum(dim=1, keepdim=True)
    names = [SITES["pattern"].hook_name(layer) for layer in range(model.cfg.n_layers)]
    windows: dict[int, Tensor] = {}
    mean, batches = Mean(prompts.order if keep_episodes else None), prompts.batches(batch_size)
    with progress("Reading attention", len(batches)) as advance:
        for batch in batches:
            cache, rows = watch(model, batch.of(prompts.tokens), names)[1], batch.rows
            pattern = batch.widen(batch.widen(at_least_float32(torch.stack([cache[name] for name in names])), 3), 4)
            if (length := len(batch.columns)) not in windows:
                windows[length] = visible_keys(model, batch.of(prompts.tokens))
            seen = batch.widen(batch.widen(windows[length].to(pattern), 1), 2)[:, None]
            on_targets, on_candidates = targets[rows] * seen, candidates[rows] * seen
            share = on_targets.sum(dim=-1, keepdim=True) / on_candidates.sum(dim=-1, keepdim=True).clamp(min=1)
            evenly = on_candidates * share
            masks = torch.stack([on_targets, evenly, (on_targets - evenly) / (1 - share).clamp(min=1e-6)])
            masks = masks * weights[rows, :, None]
            mean.add(
                einsum(masks, pattern, "measure layer n query key, layer n head query key -> measure layer head n")
            )
            advance(1)
    layers, heads = (list(range(count)) for count in (model.cfg.n_layers, model.cfg.n_heads))
    result = mean.result("attention", {"measure": ["attention", "chance", "score"], "layer": layers, "head": heads})
    low = torch.cat([result.low[:2].clamp(min=0), result.low[2:]])
    if (each := result.per_episode) is not None and len(each) < len(kept):
        each = each.new_full((len(kept), *each.shape[1:]), torch.nan).index_put((kept,), each)
    return replace(result, low=low, high=result.high.clamp(max=1), per_episode=each)


def _checked_mask(mask: object, visible: Bool[Tensor, "n query key"]) -> Bool[Tensor, "n query key"]:
    shape = visible.shape
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape not in (shape, shape[1:]):
        raise ProbeError(f"A mask must be a boolean tensor of shape {list(shape)} or {list(shape[1:])}.")
    return mask.to(visible.device) & visible
