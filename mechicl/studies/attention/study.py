"""Every head's pattern, copying and composition, and what ablating the induction heads does."""

import numpy as np
import torch

import probes
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.seeds import stream
from mechicl.studies.accuracy.study import episodes_of
from mechicl.studies.attention.result import HeadSurvey
from mechicl.studies.shared.heads import EFFECT_EPISODES, head_roles, head_scores, head_strengths
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import evaluations
from mechicl.task.layout import LabelRanks
from mechicl.task.patterns import PATTERNS

_ABLATION_POINTS = 7
_RANDOM_GROUPS = 3


def survey_heads(model: HookedModel, episodes: int, seed: int, label_ranks: LabelRanks, ablate: bool) -> HeadSurvey:
    found_on = sample_episodes(model, "icl", episodes, seed=seed, label_ranks=label_ranks)
    fresh = sample_episodes(model, "icl", episodes, seed=seed + 1, label_ranks=label_ranks)
    roles = head_roles(model, found_on)
    labels = model.sampler.layout.labels_at(label_ranks)
    return HeadSurvey(
        roles=roles,
        scores={pattern: head_scores(model, fresh, pattern) for pattern in PATTERNS},
        strengths=head_strengths(model, fresh[:EFFECT_EPISODES]),
        copying=probes.copying_scores(model, torch.arange(labels.start, labels.stop, device=model.cfg.device)),
        composition={into: probes.composition_scores(model, into) for into in "qkv"},
        ablation=_ablation_curves(model, roles["induction"], fresh, seed + 1) if ablate and roles["induction"] else {},
    )


def _ablation_curves(model: HookedModel, heads: list[str], icl: Episodes, seed: int) -> dict[str, probes.Result]:
    """Two-choice ICL, and full-output IWL on the ten commonest classes. Each task's means are its own."""
    iwl = episodes_of(model, evaluations(model.sampler.layout)["iwl_common"], len(icl), seed)
    sizes = np.linspace(0, len(heads), _ABLATION_POINTS).round().astype(int).tolist()
    curves = {}
    synonyms = model.sampler.layout.labels_per_class
    rights = iwl.classes[:, -1:] * synonyms + torch.arange(synonyms, device=iwl.classes.device)
    for name, batch, answers, metric in (("icl", icl, icl.answers, "two_choice"), ("iwl", iwl, rights, "accuracy_any")):
        curves[name] = probes.ablation_curve(
            model,
            batch.tokens,
            answers,
            heads,
            sizes=sizes,
            metric=metric,
            random_groups=_RANDOM_GROUPS,
            generator=stream(seed, "random heads"),
        )
    return curves
