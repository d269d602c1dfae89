"""What every probe is wrapped in: the same values whatever modes PyTorch is in, and a task in place of tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from probes.core.checks import ProbeError

P = ParamSpec("P")
R = TypeVar("R")

_NARROWEST_ROUGH = 256
_FIXED_BY_A_TASK = ("attention_mask", "at", "corrupt_answers", "reference_tokens", "reference_mask", "baseline_tokens")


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
            found = function(*map(_ordinary, args), **{name: _ordinary(value) for name, value in kwargs.items()})
        if name := getattr(getattr(args[0] if args else kwargs.get("model"), "cfg", None), "model_name", None):
            found = _noting(found, model=str(name))
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            found = _noting(found, generator_seed=generator.initial_seed())
        return found

    return wrapped


def probe(function: Callable[..., R]) -> Callable[..., R]:
    """As ``exact``. A task or pairs may stand for the tokens and answers, and one episode needs no batch dimension."""
    signature = inspect.signature(function)
    function = exact(function)

    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> R:
        if len(args) > 1 and (hasattr(args[1], "laid_out") or hasattr(args[1], "arguments")):
            tensors, options = _unpacked(signature.parameters, args[0], args[1], kwargs)
            return _noting(function(args[0], *tensors, *args[2:], **options), seed=getattr(args[1], "seed", None))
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


def _unpacked(
    parameters: Mapping[str, inspect.Parameter], model: Any, task: Any, options: dict[str, Any]
) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors that a `Task`, or anything with the ``arguments`` of pairs, stands for, and the other arguments."""
    if list(parameters)[1] not in ("tokens", "clean_tokens"):
        raise ProbeError(f"This function takes {list(parameters)[1]}, and no prompts: a task cannot stand for those.")
    paired = "corrupt_tokens" in parameters
    ablates = "reference_tokens" in parameters
    scored = "answers" in parameters
    if hasattr(task, "laid_out"):
        if fixed := [name for name in _FIXED_BY_A_TASK if options.get(name) is not None]:
            raise ProbeError(f"A task has its own counterfactuals, padding and answers: leave {fixed[0]} out.")
        metric = options.get("metric", "logit_diff" if "metric" in parameters or task.wrong else "log_prob")
        clean, corrupt, answers, layout = task.laid_out(model, metric if scored else None, paired or ablates)
        options = options | {"attention_mask": layout}
    else:
        clean, corrupt, answers = task.arguments
        if ablates and options.get("reference_tokens") is None:
            options = options | {"reference_tokens": corrupt}
    return [clean, *[corrupt] * paired, *[answers] * scored], options


def _noting(found: Any, **origin: Any) -> Any:
    """What can be saved remembers where it came from."""
    if is_dataclass(found) and not isinstance(found, type) and isinstance(known := getattr(found, "origin", 0), dict):
        return replace(found, origin=known | origin)
    return found


def _ordinary(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def is_faster_rough(weight: Tensor) -> bool:
    """Whether products with this matrix would be faster in bfloat16. In a narrow model, the time goes elsewhere."""
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return has_bfloat16 and weight.is_cpu and weight.dtype == torch.float32 and min(weight.shape) >= _NARROWEST_ROUGH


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
