"""Changing what a step does without editing it: one's own episodes or loss, and a function that follows each update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights, initial_weights
from mechicl.seeds import stream
from mechicl.task.episodes import Episodes
from mechicl.training.episode_source import EpisodeSource

Loss = Callable[[Tensor, Episodes], Tensor]
"""From the query's logits ``[episode, output]`` and the batch, to a scalar."""
OnStep = Callable[[int, Weights], Any]
"""Called with the number of updates so far, and the live parameters by name."""

_SHORT_NAMES = {"embed.W_E": "W_E", "unembed.W_U": "W_U", "unembed.b_U": "b_U"}


@dataclass(frozen=True)
class Callbacks:
    loss: Loss | None = None
    on_step: OnStep | None = None
    episodes: EpisodeSource | None = None

    @property
    def names(self) -> list[str]:
        """Of those that are given."""
        return [name for name, function in vars(self).items() if function is not None]


def checked_loss(loss: Loss, batch: Episodes, logits: Float[Tensor, "episode output"]) -> Float[Tensor, ""]:
    """The function gets a copy of the batch, so it may write into it."""
    try:
        value = loss(logits, Episodes(*(part.clone() for part in vars(batch).values())))
    except (TypeError, AttributeError) as error:
        error.add_note("loss= gets the logits and the Episodes. The answers are batch.labels[:, -1].")
        raise
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise MechiclError(f"loss= gave {found}: return a tensor of one number, such as the mean over the episodes.")
    if logits.requires_grad and not value.requires_grad:
        raise MechiclError("loss= gave a value without a gradient, so nothing would train: compute it from the logits.")
    if not value.isfinite() and logits.isfinite().all():
        raise MechiclError(f"loss= gave {value.item()} for finite logits: make it finite for all of them.")
    return value.reshape(())


@torch.no_grad()
def call_on_step(on_step: OnStep, step: int, weights: Weights) -> None:
    """A call that fails is undone, so that a resumed run can make it again."""
    parameters = {_SHORT_NAMES.get(name, name): weight for name, weight in weights.items()}
    memory = {name: weight.data for name, weight in parameters.items()}
    before = {name: weight.clone() for name, weight in memory.items()}
    try:
        given = dict(parameters)
        returned = on_step(step, given)
        if _holds_new_weights(returned, parameters, memory):
            raise MechiclError(
                "on_step returned new tensors, which changes no weight: edit one in place, as in "
                "parameters['W_E'].copy_(new), and return nothing."
            )
        for name, tensor in given.items():
            if tensor is not parameters.get(name):
                raise MechiclError(
                    f"on_step assigned to parameters[{name!r}], which changes no weight: edit one in place, as in "
                    "parameters['W_E'].copy_(new)."
                )
            # Assigning to .data would part a tied W_U from W_E, of which it is a view.
            if not tensor.data.is_set_to(memory[name]):
                memory[name].copy_(tensor)
    except BaseException:
        for name, weight in memory.items():
            weight.copy_(before[name])
        raise
    finally:
        for name, weight in parameters.items():
            weight.data = memory[name]


def _holds_new_weights(value: Any, parameters: Weights, memory: Weights) -> bool:
    """An edit in place returns its tensor or a view of it, and a logger may return a number."""
    if isinstance(value, Mapping):
        renamed = any(name in parameters and each is not parameters[name] for name, each in value.items())
        return renamed or _holds_new_weights(list(value.values()), parameters, memory)
    if isinstance(value, list | tuple):
        return any(_holds_new_weights(each, parameters, memory) for each in value)
    if not getattr(value, "ndim", 0):
        return False
    live = {weight.untyped_storage().data_ptr() for weight in (*memory.values(), *parameters.values())}
    return not isinstance(value, Tensor) or value.untyped_storage().data_ptr() not in live


def label_reset(config: Config) -> OnStep:
    """Temporary forgetting (Anand et al., 2024): early in training, the labels' weights are drawn afresh at intervals.

    No label then keeps its weights for long, so the blocks must learn a copy that works for any.
    """

    def on_step(step: int, parameters: Weights) -> None:
        if step % config.reset_labels_every == 0 and step <= config.reset_labels_share * config.steps:
            fresh = initial_weights(config, len(parameters["W_E"]), stream(config.seed, "reset", step))
            parameters["W_E"].copy_(fresh["embed.W_E"])
            parameters["W_U"].copy_(fresh["unembed.W_U"])

    return on_step
