"""Trained models and tools for studying in-context learning inside a Transformer.

The names in ``__all__`` are the public interface. They load on first use, which keeps ``--help`` quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mechicl.analysis.accuracy import Accuracy, measure_accuracy
    from mechicl.analysis.circuits import CircuitStudy, study_circuit
    from mechicl.analysis.heads import head_roles, head_scores
    from mechicl.analysis.intervals import Estimate
    from mechicl.analysis.pixels import attribute_pixels
    from mechicl.episodes.batch import Episodes
    from mechicl.episodes.counterfactuals import Pairs, sample_pairs
    from mechicl.episodes.own import OwnEpisode, make_episode, read_episode
    from mechicl.episodes.sampler import sample_episodes
    from mechicl.errors import MechiclError
    from mechicl.failure.repairs import Repairs, measure_repairs
    from mechicl.failure.study import Explanation, explain_failure
    from mechicl.failure.verdict import verdict
    from mechicl.figures.dispatch import plot
    from mechicl.model.hooked import HookedModel
    from mechicl.runs.loading import load

__all__ = [
    "Accuracy",
    "CircuitStudy",
    "Episodes",
    "Estimate",
    "Explanation",
    "HookedModel",
    "MechiclError",
    "OwnEpisode",
    "Pairs",
    "Repairs",
    "attribute_pixels",
    "explain_failure",
    "head_roles",
    "head_scores",
    "load",
    "make_episode",
    "measure_accuracy",
    "measure_repairs",
    "plot",
    "read_episode",
    "sample_episodes",
    "sample_pairs",
    "study_circuit",
    "verdict",
]

_HOMES = {
    "Accuracy": "analysis.accuracy",
    "CircuitStudy": "analysis.circuits",
    "Episodes": "episodes.batch",
    "Estimate": "analysis.intervals",
    "Explanation": "failure.study",
    "HookedModel": "model.hooked",
    "MechiclError": "errors",
    "OwnEpisode": "episodes.own",
    "Pairs": "episodes.counterfactuals",
    "Repairs": "failure.repairs",
    "attribute_pixels": "analysis.pixels",
    "explain_failure": "failure.study",
    "head_roles": "analysis.heads",
    "head_scores": "analysis.heads",
    "load": "runs.loading",
    "make_episode": "episodes.own",
    "measure_accuracy": "analysis.accuracy",
    "measure_repairs": "failure.repairs",
    "plot": "figures.dispatch",
    "read_episode": "episodes.own",
    "sample_episodes": "episodes.sampler",
    "sample_pairs": "episodes.counterfactuals",
    "study_circuit": "analysis.circuits",
    "verdict": "failure.verdict",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mechicl' has no attribute {name!r}")
    return getattr(import_module(f"mechicl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
