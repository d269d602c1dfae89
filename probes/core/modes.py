"""Giving the same values whatever modes PyTorch is in."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def exact(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator that runs a function as every probe runs: without autocast, inference mode or gradients.

    Tensors made in inference mode are copied, so that the function can still take gradients where it asks for them.

    Args:
        function: Any function.

    Returns:
        The wrapped function.

    Examples:
        >>> probes.exact(torch.is_grad_enabled)()
        False
    """

    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> R:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            for device in ("cpu", "cuda", "mps"):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            return function(*map(_ordinary, args), **{name: _ordinary(value) for name, value in kwargs.items()})

    return wrapped


def probe(function: Callable[P, R]) -> Callable[P, R]:
    """As ``exact``, and one episode's tokens, mask and answers may come without a batch dimension."""
    signature, function = inspect.signature(function), exact(function)

    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> R:
        bound = signature.bind(*args, **kwargs)
        given = {name: value for name, value in bound.arguments.items() if isinstance(value, Tensor)}
        if single := [name for name, value in given.items() if name.endswith("tokens") and value.ndim == 1]:
            if single != ["reference_tokens"]:
                single += [name for name in given if name.endswith(("answers", "mask")) and given[name].ndim < 2]
                if bound.arguments.get("at") is not None:
                    width = len(given[single[0]])
                    single += [name for name in given if name.endswith("answers") and len(given[name]) == width]
            bound.arguments.update({name: given[name][None] for name in single})
        return function(*bound.args, **bound.kwargs)

    return wrapped


def _ordinary(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 off for a while. It keeps 10 bits, so under it two right ways to one result differ by 1e-3.

    PyTorch 2.9 added a second switch, and refuses to read the first while the two disagree. So both are set.
    """
    switches: list[Any] = []
    if hasattr(torch.backends, "fp32_precision"):
        switches = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    values = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, value in zip(switches, values, strict=True):
            # A switch that followed the global one goes on following it.
            switch.fp32_precision = "none"
            if switch.fp32_precision != value:
                switch.fp32_precision = value
