"""Copies of weights that refuse a write, which would otherwise be lost without a word."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mechicl.errors import MechiclError

_HARMLESS = ("requires_grad_", "share_memory_")


class ReadOnly(Tensor):
    """Its views are read-only too. All that is computed from it, and what ``detach`` gives, can be written to."""

    advice = ""

    @classmethod
    def of(cls, tensor: Tensor, advice: str) -> Tensor:
        copy = tensor.as_subclass(cls)
        copy.advice = advice
        return copy

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        subject = args[0] if args else kwargs.get("tensor")
        in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
        writes = in_place or name == "__setitem__" or func == Tensor.data.__set__  # type: ignore[attr-defined]
        if advice := getattr(kwargs.get("out", subject if writes else None), "advice", ""):
            raise MechiclError(f"This is a copy, so the model would not change: edit {advice}, or a .clone().")
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__reduce_ex__", "__deepcopy__", "__repr__"):
                return func(subject.as_subclass(Tensor), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            if not isinstance(subject, cls) or not isinstance(result, Tensor) or result is subject:
                return result
            # nn.Parameter insists that detach keeps the type.
            if name == "detach":
                return cls.of(result, "")
            is_view = result._base is not None or func == Tensor.data.__get__  # type: ignore[attr-defined]
            return cls.of(result, subject.advice) if subject.advice and is_view else result
