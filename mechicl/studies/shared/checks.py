"""What a study refuses: counts and seeds that are none, and models for which its figures would be wrong."""

from copy import deepcopy
from numbers import Integral, Real

import torch
from jaxtyping import Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.architecture import has_hooks
from mechicl.model.clamps import LIFT, Clamping
from mechicl.model.hooked import HookedModel
from mechicl.model.recurrent import RecurrentModel
from mechicl.model.sampling import require_own_model
from mechicl.task.counterfactuals import Pairs
from mechicl.task.episodes import Episodes
from mechicl.task.sampler import MAX_EPISODES


def checked_count(name: str, count: object, least: int = 1, most: int = MAX_EPISODES) -> int:
    if isinstance(count, Episodes | Pairs):
        raise MechiclError(f"{name} is how many to draw, and not the episodes themselves: give a number, such as 512.")
    if isinstance(count, bool) or not isinstance(count, Integral) or not least <= int(count) <= most:
        raise MechiclError(f"{name}={_briefly(count)} will not do: give a whole number from {least} to {most:,}.")
    return int(count)


def checked_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise MechiclError(f"seed={_briefly(seed)} will not do: give a whole number, such as 0.")
    return int(seed)


def _briefly(value: object) -> str:
    return f"{value!r:.40}" if isinstance(value, Real | str | None) else f"<{type(value).__name__}>"


def require_studiable(model: HookedModel, under_copy_clamp: str = "it has no selection failure to study") -> None:
    require_own_model(model)
    if isinstance(model, RecurrentModel):
        model.refuse_probing()
    if model.cfg.dtype not in (torch.float32, torch.float64):
        raise MechiclError(f"{model.cfg.dtype} is too coarse to split logits in: call model.float() first.")
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise MechiclError(
                f"{name} holds NaN or infinity, so no study of {model.cfg.model_name} would mean anything: keep the "
                "weights finite. To ban a label, give it a bias of -100."
            )
    if Clamping(model.config.clamps).copy:
        raise MechiclError(
            f"Under its copy clamp {model.cfg.model_name} can only answer with a label of the context, so "
            f"{under_copy_clamp}: {LIFT}."
        )


def require_no_edits(model: HookedModel, tokens: Int[Tensor, "n position"]) -> None:
    """What is computed from the weights would miss a hook that changes the logits of these tokens. One may watch."""
    if not has_hooks(model):
        return
    bare = deepcopy(model)
    for part in bare.modules():
        part._forward_hooks.clear()
        part._forward_pre_hooks.clear()
    if not torch.allclose(model.query_logits(tokens), bare.query_logits(tokens), atol=1e-3):
        raise MechiclError(
            "A hook changes this model's logits, and what is computed from its weights would miss that: make the "
            "edit in the weights, or call model.reset_hooks(including_permanent=True)."
        )
