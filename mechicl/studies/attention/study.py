"""Every head's pattern, copying and composition, and what ablating the induction heads does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import probes
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.seeds import stream
from mechicl.studies.accuracy.study import episodes_of
from mechicl.studies.shared.heads import head_roles, head_scores
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import evaluations
from mechicl.task.layout import LabelRanks
from mechicl.task.patterns import PATTERNS

_ABLATION_POINTS = 7
_RANDOM_GROUPS = 3


@dataclass(frozen=True)
class HeadSurvey:
    """``roles`` come from one set of episodes, and ``scores`` and ``ablation`` from another."""

    roles: dict[str, list[str]]
    scores: dict[str, probes.Result]
    copying: probes.Result
    composition: dict[str, probes.Result]
    ablation: dict[str, probes.Result]

    def to_dict(self) -> dict[str, Any]:
        groups = {"scores": self.scores, "composition": self.composition, "ablation": self.ablation}
        plain = {name: {key: result.to_dict() for key, result in group.items()} for name, group in groups.items()}
        return {"roles": self.roles, "copying": self.copying.to_dict()} | plain


def survey_heads(model: HookedModel, episodes: int, seed: int, label_ranks: LabelRanks, ablate: bool) -> HeadSurvey:
    found_on, fresh = (
        sample_episodes(model, "icl", episodes, seed=s, label_ranks=label_ranks) for s in (seed, seed + 1)
    )
    roles, labels = head_roles(model, found_on), model.sampler.layout.labels_at(label_ranks)
    return HeadSurvey(
        roles,
        {pattern: head_scores(model, fresh, pattern) for pattern in PATTERNS},
        probes.copying_scores(model, torch.arange(labels.start, labels.stop, device=model.cfg.device)),
        {into: probes.composition_scores(model, into) for into in "qkv"},
        _ablation_curves(model, roles["induction"], fresh, seed + 1) if ablate and roles["induction"] else {},
    )


def _ablation_curves(model: HookedModel, heads: list[str], icl: Episodes, seed: int) -> dict[str, probes.Result]:
    """Two-choice ICL, and full-output IWL on the ten commonest classes. Each task's means are its own."""
    iwl = episodes_of(model, evaluations(model.sampler.layout)["iwl_common"], len(icl), seed)
    sizes = np.linspace(0, len(heads), _ABLATION_POINTS).round().astype(int).tolist()
    curves = {}
    synonyms = model.sampler.layout.labels_per_class
    rights = iwl.classes[:, -1:] * synonyms + torch.arange(synonyms, device=iwl.classes.device)
    for name, batch, answers, metric in (("icl", icl, icl.answers, "two_choice"), ("iwl", iwl, rights, "accuracy_any")):
        controls: dict[str, Any] = {"random_groups": _RANDOM_GROUPS, "generator": stream(seed, "random heads")}
        curves[name] = probes.ablation_curve(
            model, batch.tokens, answers, heads, sizes=sizes, metric=metric, **controls
        )
    return curves
