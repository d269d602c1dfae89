"""What lies between a sublayer's output and the stream: a norm in Gemma 2 and OLMo 2, and a multiplier in Granite.

In any one run, such a norm only scales its input, so each head or neuron has an exact share of what comes out.
"""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from probes.core.checks import Model
from probes.core.model_facts import Affine, norm_of
from probes.core.structure import wrapped_config
from probes.core.weights import Norm


@dataclass(frozen=True)
class AfterSublayer:
    """The stream gets ``linear(output) / norm.scale(output) + shift``. In most models, that is the output itself."""

    norm: Norm
    affine: Affine
    multiplier: float

    @classmethod
    def of(cls, model: Model, layer: int, kind: str) -> "AfterSublayer":
        """For the ``kind`` attention or mlp."""
        name = "ln1_post" if kind == "attention" else "ln2_post"
        affine = norm_of(model, model.blocks[layer], name)
        norm = Norm(None, 0.0) if affine.gain is None else Norm.of(model)
        return cls(norm, affine, getattr(wrapped_config(model), "residual_multiplier", 1.0))

    def __call__(self, output: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self.linear(output) / self.norm.scale(output) + self.shift

    def linear(self, part: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        part = self.affine.after(part)
        return part if self.multiplier == 1 else self.multiplier * part

    @property
    def shift(self) -> Float[Tensor, " d_model"] | float:
        return 0.0 if self.affine.shift is None else self.multiplier * self.affine.shift
