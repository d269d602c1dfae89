"""The parts of a Transformer that read the residual stream, in order, with the numbers of their inputs and outputs."""

from typing import NamedTuple

from probes.core.checks import Model
from probes.core.model_facts import has_mlps, is_parallel


class Reader(NamedTuple):
    """A layer's attention or MLP, or the logits. An attention's inputs are all its heads' q, then k, then v."""

    kind: str
    layer: int
    sources: int
    """How many of the graph's sources come before it."""
    inputs: range
    """Its destinations in the graph."""
    outputs: range
    """Its own sources in the graph."""


def readers(model: Model) -> list[Reader]:
    found, heads, sources, at = [], model.cfg.n_heads, 1, 0
    for layer in range(model.cfg.n_layers):
        before = sources
        outputs = range(sources, sources := sources + heads)
        found.append(Reader("attention", layer, before, range(at, at := at + 3 * heads), outputs))
        if has_mlps(model):
            heard, outputs = before if is_parallel(model) else sources, range(sources, sources := sources + 1)
            found.append(Reader("mlp", layer, heard, range(at, at := at + 1), outputs))
    return [*found, Reader("logits", model.cfg.n_layers, sources, range(at, at + 1), range(0))]
