"""Freezing and weight decay by part. A head is a slice of several parameters, so both work entry by entry."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from mechicl.model.architecture import prefixed
from mechicl.parts import Part
from mechicl.training.network import Network


class FreezeAndDecay:
    """A parameter that is frozen whole gets no gradient. In the others, Adam leaves an entry whose gradient is always
    zero exactly as it is. Decay is AdamW's, and passes over what is frozen."""

    def __init__(self, network: Network) -> None:
        config = network.config
        self.frozen: dict[nn.Parameter, Tensor] = {}
        self.decay: dict[nn.Parameter, Tensor] = {}
        for parameter, entries in _entries(network, config.parts("freeze"), matrices=False).items():
            if entries.all():
                parameter.requires_grad_(False)
            else:
                self.frozen[parameter] = entries
        if config.weight_decay:
            everything = [Part("W_E"), Part("W_U"), Part("encoder"), *(Part("", n) for n in range(config.layers))]
            for parameter, entries in _entries(network, config.parts("decay_on") or everything, matrices=True).items():
                if parameter.requires_grad:
                    free = entries & ~self.frozen[parameter] if parameter in self.frozen else entries
                    self.decay[parameter] = config.weight_decay * free.to(parameter.dtype)

    @torch.no_grad()
    def apply(self, optimizer: torch.optim.Optimizer) -> None:
        """Between the backward pass and the optimiser's step."""
        for parameter, entries in self.frozen.items():
            if parameter.grad is not None:
                parameter.grad.masked_fill_(entries, 0)
        for group in optimizer.param_groups if self.decay else ():
            for parameter in group["params"]:
                if parameter in self.decay:
                    parameter.mul_(1 - group["lr"] * self.decay[parameter])


@torch.no_grad()
def _entries(network: Network, parts: list[Part], matrices: bool) -> dict[nn.Parameter, Tensor]:
    """For each parameter that the parts touch, which of its entries. With ``matrices``, a part that has any leaves out
    its biases and gains."""
    if not parts:
        return {}
    # A copy's named views show where each weight lies among the fused parameters.
    transformer = deepcopy(network.transformer)
    encoder = deepcopy(network.encoder)
    views = transformer.weights() | prefixed("encoder.", dict(encoder.named_parameters()))
    for view in views.values():
        view.zero_()
    for part in parts:
        names = [name for name in views if part.covers(name)]
        if matrices:
            names = [name for name in names if "W_" in name or ("weight" in name and views[name].ndim > 1)] or names
        for name in names:
            views[name][slice(None) if part.head is None else part.head] = 1
    real = [*network.transformer.parameters(), *network.encoder.parameters()]
    marked = [*transformer.parameters(), *encoder.parameters()]
    return {parameter: marks != 0 for parameter, marks in zip(real, marked, strict=True) if marks.any()}
