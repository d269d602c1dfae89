"""The JSON of EAP-IG (Hanna et al., 2024) and MIB (Mueller et al., 2025), whose edges hold at all positions."""

import re
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from probes.circuits.graph import Edges, Graph
from probes.core.checks import ProbeError


def encode(graph: Graph, mask: Edges, scores: Float[Tensor, "source destination group"]) -> dict[str, Any]:
    sources = graph.axes["source"]
    if len(graph.groups) > 1 or "L0MLP" not in sources:
        raise ProbeError(
            "MIB's format needs a model with MLPs, and edges that hold at all positions: search again with "
            "graph=probes.Graph.whole(model), or leave format out."
        )
    layers = sum(name.endswith("MLP") for name in sources)
    cfg = {
        "n_layers": layers,
        "n_heads": (len(sources) - 1) // layers - 1,
        "parallel_attn_mlp": not graph.exists[1, graph.axes["destination"].index("L0MLP"), 0],
        "d_model": graph.d_model,
    }
    used = {name.partition(".")[0] for edge in graph.edges(mask) for name in edge[:2]} | {"logits"}
    entries = zip(_edge_names(graph), scores[graph.exists].tolist(), mask[graph.exists].tolist(), strict=True)
    return {
        "cfg": cfg,
        "nodes": {_theirs(name): {"in_graph": name in used} for name in [*sources, "logits"]},
        "edges": {name: {"score": score, "in_graph": kept} for name, score, kept in entries},
    }


def decode(stored: dict[str, Any]) -> tuple[Graph, Edges, Float[Tensor, "source destination group"]]:
    cfg = stored["cfg"]
    edges = stored["edges"]
    if any("neurons" in node and not all(node["neurons"]) for node in stored["nodes"].values()):
        raise ValueError("it keeps only some neurons of a node, and a circuit here is one of edges")
    if cfg["n_layers"] * (cfg["n_heads"] + 1) > len(stored["nodes"]):
        raise ValueError("it has fewer nodes than its cfg says")
    graph = _graph(cfg)
    names = _edge_names(graph)
    if odd := edges.keys() ^ set(names):
        raise ValueError(f"its edges are not those that its cfg gives, starting with {min(odd)}")
    mask = graph.exists.masked_scatter(graph.exists, torch.tensor([bool(edges[name]["in_graph"]) for name in names]))
    scores = torch.full(mask.shape, torch.nan)
    scores[graph.exists] = torch.tensor([float(edges[name]["score"]) for name in names])
    return graph, mask, scores


def _graph(cfg: dict[str, Any]) -> Graph:
    sources = ["embed"]
    heard: dict[str, int] = {}
    for layer in range(cfg["n_layers"]):
        heads = [f"L{layer}H{head}" for head in range(cfg["n_heads"])]
        heard |= {f"{head}.{part}": len(sources) for part in "qkv" for head in heads}
        heard[f"L{layer}MLP"] = len(sources) + (0 if cfg["parallel_attn_mlp"] else len(heads))
        sources += [*heads, f"L{layer}MLP"]
    heard["logits"] = len(sources)
    stored = {
        "axes": {"source": sources, "destination": list(heard), "position": ["all"]},
        "columns": [0],
        "sources": list(heard.values()),
        "everywhere": [True] * len(heard),
        "d_model": cfg["d_model"],
        "by_role": False,
    }
    return Graph.from_dict(stored)


def _edge_names(graph: Graph) -> list[str]:
    names = {name: _theirs(name) for name in (*graph.axes["source"], *graph.axes["destination"])}
    return [f"{names[edge.source]}->{names[edge.destination]}" for edge in graph.edges(graph.exists)]


def _theirs(name: str) -> str:
    if head := re.fullmatch(r"L(\d+)H(\d+)(?:\.([qkv]))?", name):
        return f"a{head[1]}.h{head[2]}" + (f"<{head[3]}>" if head[3] else "")
    return re.sub(r"L(\d+)MLP", r"m\1", name).replace("embed", "input")
