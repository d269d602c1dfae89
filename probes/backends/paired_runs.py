"""What the two backends have in common for edges and paths. Tensors here have their positions first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from probes.backends.edge_sums import Wiring
from probes.core.metrics import Metric
from probes.core.readers import Reader

Stream = Float[Tensor, "position episode d_model"]
Trace = list[dict[str, Tensor]]
"""For each layer, its activations by site."""
End = Float[Tensor, "..."]
"""A run's outcome, in the form that ``measure`` reads."""
Measure = Callable[[End], Float[Tensor, " episode"]]
Receivers = dict[Reader, list[int]]
"""Some of each reader's inputs, counted from its first."""


class PairedRuns(ABC):
    """The two runs of one batch: the ``base``, which is rerun, and the ``source``.

    Both traces hold ``z`` and ``mlp_out``, and the base's also the streams that are read. They may leave out early
    positions at which the two runs are the same.
    """

    readers: list[Reader]
    W_O: list[Float[Tensor, "head d_head d_model"]]
    base: Trace
    source: Trace
    metric: Metric
    base_value: Float[Tensor, " episode"]
    source_value: Float[Tensor, " episode"]
    base_end: End
    source_end: End

    @abstractmethod
    def logits(self, end: End) -> Float[Tensor, "row output"]: ...

    @cached_property
    def against_source(self) -> Metric:
        """The KL divergence from the source run's output."""
        return replace(self.metric, kind="kl").against(self.logits(self.source_end))

    def kl(self, end: End) -> Float[Tensor, " episode"]:
        return self.against_source(self.logits(end))

    @cached_property
    def base_kl(self) -> Float[Tensor, " episode"]:
        return self.kl(self.base_end)

    @abstractmethod
    def measure(self, end: End) -> Float[Tensor, " episode"]: ...

    @abstractmethod
    def patch_edges(self, wiring: Wiring) -> End:
        """Each input gets the changes that the edges let through to it."""

    @abstractmethod
    def patch_path(self, change: Stream, receivers: Receivers, answering: Bool[Tensor, "whole episode"] | None) -> End:
        """Adds ``change`` to the receivers' inputs. Where ``answering`` is false, their outputs stay the base's."""

    @abstractmethod
    def gradients(self, share: float, measure: Measure) -> Iterator[Float[Tensor, "position episode input d_model"]]:
        """The measure's gradient at each reader, with the embeddings moved this share of the way to the source's."""

    @property
    def positions(self) -> int:
        return len(self.base[0]["z"])

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for layer in self.base + self.source for x in layer.values())

    @property
    def embedding_change(self) -> Stream:
        return self.source[0]["resid_pre"] - self.base[0]["resid_pre"]

    def stream_at(self, reader: Reader) -> Stream:
        return self.base[-1 if reader.kind == "logits" else reader.layer][reader.stream]

    def change(
        self, reader: Reader, output: Tensor | None = None, heads: list[int] | None = None
    ) -> Float[Tensor, "position episode source d_model"]:
        """What a reader would add to the stream beyond the base's, given its ``z`` or its MLP's output.

        By default that is the source run's. With ``heads``, it is the ``z`` of those alone.
        """
        site = "z" if reader.kind == "attention" else "mlp_out"
        new = self.source[reader.layer][site] if output is None else output
        old = self.base[reader.layer][site]
        if site == "mlp_out":
            return (new - old)[:, :, None]
        W_O = self.W_O[reader.layer]
        if heads is not None:
            old = take(old, 2, heads)
            W_O = take(W_O, 0, heads)
        return torch.einsum("pehd,hdm->pehm", new - old, W_O)

    def removal(self, reader: Reader) -> Float[Tensor, "position episode source d_model"]:
        """What the source run's stream would lose if each of a reader's outputs alone were the base's."""
        return self.change(reader)

    def restore(self, reader: Reader, inputs: list[int], output: Tensor, answering: Tensor | None) -> Tensor:
        """The ``output`` of a reader, with the base's in place of its receivers' where they are not ``answering``."""
        if answering is None or not inputs:
            return output
        old = self.base[reader.layer]
        kept = answering[-len(output) :, :, None]
        if reader.kind == "mlp":
            return output.where(kept, old["mlp_out"][-len(output) :])
        others = torch.tensor([head not in self.heads_of(inputs) for head in range(output.shape[2])])
        return output.where((kept | others.to(kept.device))[..., None], old["z"][-len(output) :])

    def heads_of(self, inputs: list[int]) -> list[int]:
        return sorted({index % len(self.W_O[0]) for index in inputs})


def take(x: Tensor, dim: int, indices: list[int]) -> Tensor:
    """``indices`` must ascend."""
    return x if len(indices) == x.shape[dim] else x.index_select(dim, torch.tensor(indices, device=x.device))
