"""New output weights for the worst tokens, beside two flat bonuses that cost as much loss on ordinary text."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from scipy.optimize import brentq
from torch import Tensor

import probes
from mechicl.errors import MechiclError
from mechicl.seeds import stream
from mechicl.studies.copying.intervals import share
from mechicl.studies.copying.result import Repair
from mechicl.studies.shared.intervals import mean_of

_TESTED = 100
_PROMPTS = 4
_LARGEST_BONUS = 30.0

Change = Callable[[Int[Tensor, "n position"], Float[Tensor, "n late d_model"]], Tensor]
"""From the tokens and the final norm's output at their last positions, to what the logits gain there."""


@probes.exact
def compare_repairs(model: Any, worst_first: list[int], passages: Int[Tensor, "passage position"], seed: int) -> Repair:
    """The worst tenth of the candidates are repaired on the first half of the passages, and all is tested on the rest.

    The bonuses get their sizes on those test passages, which favours them.
    """
    count = max(2, len(worst_first) // 10)
    groups = {"repaired": torch.tensor(worst_first[:count]), "others": torch.tensor(worst_first[count:])}
    repaired = groups["repaired"].to(passages.device)
    seen, fresh = passages.tensor_split(2)
    outputs = model.W_U.shape[1]
    W_U = probes.repair_copying(
        model, repaired, seen, generator=stream(seed, "forecast"), attention_mask=torch.ones_like(seen)
    )
    difference = W_U - model.W_U

    def worst(tokens: Tensor) -> Bool[Tensor, "1 1 output"]:
        return tokens.new_zeros(outputs, dtype=torch.bool).index_fill(0, repaired, True)[None, None]

    def shown(tokens: Tensor) -> Bool[Tensor, "n position output"]:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        first = tokens.new_full((len(tokens), outputs), len(places))
        first = first.scatter_reduce(1, tokens, places.expand_as(tokens), "amin")
        return first[:, None] <= places[:, None]

    bonuses = {"a bonus to the same tokens": worst, "a bonus to the context's tokens": shown}
    text = [_on_text(model, passage[None], difference, list(bonuses.values())) for passage in fresh]
    loss, cost, masses, hits = (torch.stack(part).cpu().double() for part in zip(*text, strict=True))
    changes: dict[str, Change] = {
        "none": lambda _, x: x.new_zeros(()),
        "new output weights": lambda _, x: x @ difference,
    }
    rows: dict[str, dict[str, Any]] = {"none": {}, "new output weights": {"loss added": mean_of(cost)}}
    for (name, chosen), mass, hit in zip(bonuses.items(), masses.unbind(1), hits.unbind(1), strict=True):
        size, added = _bonus_that_costs(mass, hit, float(cost.mean()))
        changes[name] = lambda tokens, _, size=size, chosen=chosen: size * chosen(tokens)[:, -1:]  # type: ignore[misc]
        rows[name] = {"bonus": size, "loss added": mean_of(added)}
    for group, ids in groups.items():
        ids = ids[torch.randperm(len(ids), generator=stream(seed, group))[:_TESTED]]
        for name, accuracy in zip(changes, _accuracies(model, ids, list(changes.values()), seed), strict=True):
            rows[name][group] = share(accuracy, _PROMPTS)
    return Repair(count, fresh[:, 1:].numel(), float(loss.mean()), rows)


@probes.exact
def require_linear_logits(model: Any, passages: Int[Tensor, "passage position"]) -> None:
    """The comparison adds its changes to logits that it computes from the final norm."""
    tokens = passages[:1, :4]
    real = probes.last_logits(model, tokens, attention_mask=torch.ones_like(tokens))
    x = _final(model, tokens)[:, -1] if hasattr(model, "ln_final") else real[:, :0]
    if x.shape[1] != len(model.W_U) or (x @ model.W_U + model.b_U - real).abs().max() > 1e-3 * real.abs().max():
        raise MechiclError(
            "This model caps, scales or projects its logits, so a repair cannot be scored: leave --text out."
        )


def _final(model: Any, tokens: Int[Tensor, "n position"]) -> Float[Tensor, "n position d_model"]:
    hook = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
    return model.ln_final(probes.record(model, tokens, hook, attention_mask=torch.ones_like(tokens))[1][hook])


def _on_text(model: Any, passage: Tensor, difference: Tensor, sets: list[Callable[..., Tensor]]) -> tuple[Tensor, ...]:
    """Its loss, and what the new weights add. For each bonus and position: its tokens' probability, and whether the
    next token is one of them."""
    tokens = passage[:, :-1]
    following = passage[:, 1:, None]
    x = _final(model, tokens)
    before = (x @ model.W_U + model.b_U).log_softmax(dim=2)
    after = (before + x @ difference).log_softmax(dim=2)
    loss = -before.gather(2, following).mean()
    added = -after.gather(2, following).mean() - loss
    masks = torch.cat([chosen(tokens).expand_as(before) for chosen in sets])
    masses = (before.exp() * masks).sum(dim=2)
    hits = masks.gather(2, following.expand(len(sets), -1, -1))[..., 0]
    return loss, added, masses, hits


def _bonus_that_costs(mass: Tensor, hit: Tensor, cost: float) -> tuple[float, Float[Tensor, " passage"]]:
    """The largest whose added loss is within ``cost``, or within none if the repair is free. A small one can help."""

    def added(bonus: float) -> Tensor:
        return ((mass * torch.tensor(bonus).expm1()).log1p() - bonus * hit).mean(dim=1)

    def excess(bonus: float) -> float:
        return float(added(bonus).mean()) - max(cost, 0) - 1e-9

    size = _LARGEST_BONUS if excess(_LARGEST_BONUS) < 0 else brentq(excess, 0, _LARGEST_BONUS)
    return size, added(size)


def _accuracies(
    model: Any, ids: Int[Tensor, " token"], changes: list[Change], seed: int
) -> Float[Tensor, "change token"]:
    tokens, answers = probes.copying_prompts(model, ids.repeat(_PROMPTS), generator=stream(seed, "repair"))
    right = []
    for part, labels in zip(tokens.split(32), answers[:, :1].split(32), strict=True):
        x = _final(model, part)[:, -1:]
        logits = x @ model.W_U + model.b_U
        right.append(torch.cat([(logits + change(part, x)).argmax(dim=2) == labels for change in changes], dim=1))
    return torch.cat(right).cpu().float().view(_PROMPTS, len(ids), -1).mean(dim=0).T
