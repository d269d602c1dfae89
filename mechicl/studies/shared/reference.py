"""The standard that other labels are compared with: one band, its episodes, and the induction heads found on them."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from jaxtyping import Bool
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.checks import checked_seed, require_studiable
from mechicl.studies.shared.heads import induction_heads
from mechicl.studies.shared.scoring import Edit
from mechicl.task.layout import Ranks

EPISODES = 512

P = ParamSpec("P")
T = TypeVar("T")


class Reference:
    """All that is found or chosen comes from the episodes of ``seed``. Results are measured on those of ``seed + 1``.

    The reference ``band`` is the middle ranks, unless other ``ranks`` are given. ``bands`` are all the trained ones.
    """

    def __init__(self, model: HookedModel, seed: int, ranks: Ranks | None = None) -> None:
        require_studiable(model)
        self.model = model
        self.seed = checked_seed(seed)
        self.layout = model.sampler.layout
        self.bands = [Band.at(self.layout, each) for each in self.layout.label_bands()]
        self.band = Band.at(self.layout, ranks or self.layout.middle_ranks())
        self.untrained = Band.at(self.layout, None)
        self.episodes = sample_episodes(model, "icl", EPISODES, seed=seed, label_ranks=self.band.ranks)
        self.induction_strengths = induction_heads(model, self.episodes)
        self.induction_heads = list(self.induction_strengths)
        self.computed: dict[Hashable, Any] = {}

    def require_induction(self) -> None:
        if not self.induction_heads:
            raise MechiclError(
                f"{self.model.cfg.model_name} has no induction heads, so nothing to repair: use a checkpoint with ICL."
            )

    @cached_property
    def induction_masks(self) -> dict[int, Bool[Tensor, " head"]]:
        """For each layer that has induction heads, which they are."""
        chosen = [head in self.induction_heads for head in self.model.all_head_labels()]
        masks = torch.tensor(chosen, device=self.model.cfg.device).view(self.model.cfg.n_layers, -1)
        return {layer: mask for layer, mask in enumerate(masks) if mask.any()}

    def scaling_induction(self, gain: float) -> list[Edit]:
        """Edits that multiply the induction heads' output at the query."""

        def scale(heads: Tensor, z: Tensor) -> Tensor:
            z = z.clone()
            z[:, -1, heads] *= gain
            return z

        return [(f"blocks.{layer}.attn.hook_z", partial(scale, heads)) for layer, heads in self.induction_masks.items()]


def once(function: Callable[Concatenate[Reference, P], T]) -> Callable[Concatenate[Reference, P], T]:
    """Keeps the function's result with its reference, so that the studies share it and it is freed with the model."""

    @wraps(function)
    def cached(reference: Reference, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if (key := (function, args, *kwargs.items())) not in reference.computed:
            reference.computed[key] = function(reference, *args, **kwargs)
        return reference.computed[key]

    return cached
