"""Who wins a conflict, whether both answers are in the residual stream at once, and where one pulls ahead.

Let d be the logit of the query's training label less that of the other class's. A pair of episodes differs only in
whether the context agrees with training, so it splits d into what stays the same and what changes sign:

    memory = (d_agree + d_conflict) / 2        context = (d_agree - d_conflict) / 2

In the conflict, d = memory - context.
"""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes, sample_pairs
from mechicl.studies.conflict.outcomes import ConflictOutcomes, outcomes_of
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.scoring import Values, in_batches
from mechicl.task.layout import Layout, Ranks, band_name
from probes import record

_CLASS_BANDS = ((1, 10), (11, 100), (101, 400), (800, 1200))


@dataclass(frozen=True)
class Presence:
    """One band of classes. ``memory`` and ``context`` are the two pulls in logits, by the logit lens at each `stages`.

    ``both`` is the share of conflicts in which both pulls are positive at the output. Its control shows held-out images
    under the same labels. ``top_two`` is the share in which the two answers are the model's first two choices, and
    ``held_out`` is full-output ICL in the control, where memory has no answer.
    """

    band: str
    outcomes: ConflictOutcomes
    memory: list[Estimate]
    context: list[Estimate]
    both: Estimate
    both_control: Estimate
    top_two: Estimate
    held_out: Estimate
    leads_from: str | None
    """The stage from which the pull that wins stays ahead, beyond its interval."""


def class_bands(layout: Layout) -> list[Ranks]:
    return [(first, min(last, layout.trained)) for first, last in _CLASS_BANDS if first < layout.trained]


def stages(model: HookedModel) -> dict[str, str]:
    """The hook of the stream after each sublayer."""
    found = {"embedding": "blocks.0.hook_resid_pre"}
    for layer in range(model.cfg.n_layers):
        if model.cfg.attn_only:
            found[f"L{layer} attention"] = f"blocks.{layer}.hook_resid_post"
        else:
            found[f"L{layer} attention"] = f"blocks.{layer}.hook_resid_mid"
            found[f"L{layer} MLP"] = f"blocks.{layer}.hook_resid_post"
    return found


def measure_presence(model: HookedModel, ranks: Ranks, episodes: int, seed: int) -> Presence:
    layout = model.sampler.layout
    pairs = sample_pairs(model, "conflict", episodes, seed=seed, class_ranks=ranks)
    answers = pairs.answers
    held_out = sample_episodes(model, "icl", episodes, seed=seed)
    runs = pairs.clean, pairs.corrupt, held_out.relabelled(answers), held_out.relabelled(answers.flip(1))
    agree, conflict, held_out_agree, held_out_conflict = (
        in_batches(partial(_read, model), run.tokens, answers) for run in runs
    )
    memory, context = _pulls(agree, conflict)
    control = _pulls(held_out_agree, held_out_conflict)
    bootstrap = Bootstrap(pairs.corrupt, layout, "conflict", seed)
    top = conflict["top"]
    return Presence(
        band=band_name(ranks),
        outcomes=outcomes_of(top[:, 0], pairs.corrupt, layout, bootstrap),
        memory=[bootstrap.mean(each) for each in memory.T],
        context=[bootstrap.mean(each) for each in context.T],
        both=bootstrap.mean(torch.minimum(memory, context)[:, -1] > 0),
        both_control=bootstrap.mean(torch.minimum(*control)[:, -1] > 0),
        top_two=bootstrap.mean((top.sort().values == answers.sort().values).all(dim=1)),
        held_out=bootstrap.mean(held_out_conflict["top"][:, 0] == answers[:, 1]),
        leads_from=_leads_from(dict(zip(stages(model), map(bootstrap.mean, conflict["lens"].T), strict=True))),
    )


def _read(model: HookedModel, tokens: Int[Tensor, "n position"], answers: Int[Tensor, "n 2"]) -> Values:
    logits, cache = record(model, tokens, hooks := list(stages(model).values()))
    normed = model.ln_final(torch.stack([cache[hook][:, -1] for hook in hooks], dim=1))
    lens = normed @ model.W_U.T[answers].mT + model.b_U[answers][:, None]
    return {"lens": lens[..., 0] - lens[..., 1], "top": logits.topk(2).indices}


def _pulls(agree: Values, conflict: Values) -> tuple[Float[Tensor, "n stage"], Float[Tensor, "n stage"]]:
    return (agree["lens"] + conflict["lens"]) / 2, (agree["lens"] - conflict["lens"]) / 2


def _leads_from(differences: dict[str, Estimate]) -> str | None:
    found = None
    memory_wins = list(differences.values())[-1].value > 0
    for stage, difference in reversed(differences.items()):
        if not (difference.low > 0 if memory_wins else difference.high < 0):
            break
        found = stage
    return found
