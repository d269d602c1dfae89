"""Refusing a product that would apply the final LayerNorm's gain twice.

Unless that gain is folded into the weights, two results of TransformerLens's tools both hold it. Each is right, and
their product, which its tutorials take, is not.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mechicl.errors import MechiclError

_PRODUCTS = (
    "mul",
    "matmul",
    "__matmul__",
    "__rmatmul__",
    "mm",
    "bmm",
    "mv",
    "dot",
    "einsum",
    "linear",
    "linalg_vecdot",
)


class _WithGain(Tensor):
    """What is derived from one has the gain too, until a product reads it."""

    @classmethod
    def of(cls, tensor: Tensor, gain: Tensor) -> Tensor:
        return tensor if tensor.is_meta or (gain == 1).all() else tensor.as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func.__name__ in _PRODUCTS
        if is_product and {NormedStream, Directions} <= set(map(type, tree_leaves(args))):
            raise MechiclError(
                "accumulated_resid(apply_ln=True) and tokens_to_residual_directions both hold the final LayerNorm's "
                "gain, and their product would count it twice: load the model with fold_ln=True, or read that stream "
                "with model.unembed or W_U."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        reads = is_product and sum(isinstance(each, Tensor) for each in tree_leaves(args)) > 1
        return result.as_subclass(cls) if type(result) is Tensor and not reads else result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is copied and saved as an ordinary tensor."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class NormedStream(_WithGain):
    pass


class Directions(_WithGain):
    pass
