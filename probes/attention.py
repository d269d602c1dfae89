"""How much each head attends to chosen positions."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from einops import einsum
from jaxtyping import Bool, Float, Integer
from torch import Tensor

from probes.core.averaging import average
from probes.core.checks import Model, ProbeError, holds, require_finite
from probes.core.model_facts import visible_keys
from probes.core.modes import probe
from probes.core.moments import at_least_float32
from probes.core.prompts import Batch, Mask, Prompts
from probes.core.result import Axes, Result
from probes.core.running import watch
from probes.core.sites import SITES


@probe
def attention_scores(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    targets: Bool[Tensor, "... query key"] | Iterable[str],
    candidates: Bool[Tensor, "... query key"] | Iterable[str] | None = None,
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
        targets: A mask ``[query, key]``, or one for each episode. Or a task's roles, as seen from its last token.
        candidates: A mask, or roles, that include the targets. By default, every position that the query can see.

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
    if holds(~visible_keys(model, longest.tokens).triu(1)):
        visible = visible.tril()
    targets = _checked_mask(prompts, targets, visible)
    candidates = _checked_mask(prompts, visible if candidates is None else candidates, visible)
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

    def attend(batch: Batch) -> Float[Tensor, "measure layer head n"]:
        _, cache = watch(model, batch.tokens, names)
        pattern = at_least_float32(torch.stack([cache[name] for name in names]))
        require_finite(model, pattern, "attention patterns")
        pattern = batch.widen(batch.widen(pattern, 3), 4)
        if (length := len(batch.columns)) not in windows:
            windows[length] = visible_keys(model, batch.tokens)
        seen = batch.widen(batch.widen(windows[length].to(pattern), 1), 2)[:, None]
        on_targets = targets[batch.rows] * seen
        on_candidates = candidates[batch.rows] * seen
        share = on_targets.sum(dim=-1, keepdim=True) / on_candidates.sum(dim=-1, keepdim=True).clamp(min=1)
        evenly = on_candidates * share
        masks = torch.stack([on_targets, evenly, (on_targets - evenly) / (1 - share).clamp(min=1e-6)])
        masks = masks * weights[batch.rows, :, None]
        return einsum(masks, pattern, "measure layer n query key, layer n head query key -> measure layer head n")

    axes: Axes = {
        "measure": ["attention", "chance", "score"],
        "layer": list(range(model.cfg.n_layers)),
        "head": list(range(model.cfg.n_heads)),
    }
    result = average(prompts, attend, "attention", axes, batch_size=batch_size, keep_episodes=keep_episodes)
    low = torch.cat([result.low[:2].clamp(min=0), result.low[2:]])
    if (each := result.per_episode) is not None and len(each) < len(kept):
        each = each.new_full((len(kept), *each.shape[1:]), torch.nan).index_put((kept,), each)
    return replace(result, low=low, high=result.high.clamp(max=1), per_episode=each)


def _checked_mask(prompts: Prompts, mask: object, visible: Bool[Tensor, "n query key"]) -> Bool[Tensor, "n query key"]:
    if prompts.layout and not isinstance(mask, Tensor):
        mask = prompts.positions(-1)[:, :, None] & prompts.positions(mask, "targets")[:, None]
    shape = visible.shape
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape not in (shape, shape[1:]):
        raise ProbeError(f"A mask must be a boolean tensor of shape {list(shape)} or {list(shape[1:])}.")
    return mask.to(visible.device) & visible
