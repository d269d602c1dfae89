"""The parts of a Transformer that read the residual stream, in order, with the numbers of their inputs and outputs."""

from typing import NamedTuple

from probes.core.checks import Model
from probes.core.model_facts import has_mlps, mlp_stream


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
    stream: str
    """The site that it reads."""


def readers(model: Model) -> list[Reader]:
    heads = model.cfg.n_heads
    found = []
    sources = 1
    destinations = 0
    for layer in range(model.cfg.n_layers):
        heard = {"resid_pre": sources, "resid_mid": sources + heads}
        parts = [("attention", "resid_pre", 3 * heads, heads), ("mlp", mlp_stream(model), 1, 1)]
        for kind, stream, reads, writes in parts if has_mlps(model) else parts[:1]:
            inputs = range(destinations, destinations + reads)
            outputs = range(sources, sources + writes)
            found.append(Reader(kind, layer, heard[stream], inputs, outputs, stream))
            destinations += reads
            sources += writes
    inputs = range(destinations, destinations + 1)
    return [*found, Reader("logits", model.cfg.n_layers, sources, inputs, range(0), "resid_post")]
