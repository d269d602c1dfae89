"""Trained models and tools for studying in-context learning inside a Transformer.

The names in ``__all__`` are the public interface. They load on first use, which keeps ``--help`` quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mechicl.analysis.pixels import attribute_pixels
    from mechicl.episodes.batch import Episodes
    from mechicl.episodes.counterfactuals import Pairs, sample_pairs
    from mechicl.episodes.sampler import sample_episodes
    from mechicl.errors import MechiclError
    from mechicl.model.hooked import HookedModel
    from mechicl.runs.loading import load

__all__ = [
    "Episodes",
    "HookedModel",
    "MechiclError",
    "Pairs",
    "attribute_pixels",
    "load",
    "sample_episodes",
    "sample_pairs",
]

_HOMES = {
    "Episodes": "episodes.batch",
    "HookedModel": "model.hooked",
    "MechiclError": "errors",
    "Pairs": "episodes.counterfactuals",
    "sample_pairs": "episodes.counterfactuals",
    "attribute_pixels": "analysis.pixels",
    "load": "runs.loading",
    "sample_episodes": "episodes.sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mechicl' has no attribute {name!r}")
    return getattr(import_module(f"mechicl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
