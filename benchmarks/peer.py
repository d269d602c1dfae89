"""Reading TransformerLens's edges as this project's."""

from transformer_lens.tools.analysis.attribution_patching import Node

from probes import Edge


def as_edge(writer: Node, reader: Node) -> Edge:
    return Edge(_name(writer), _name(reader), reader.position)


def _name(node: Node) -> str:
    if node.kind in ("embed", "logits"):
        return node.kind
    if node.head is None:
        return f"L{node.layer}MLP"
    return f"L{node.layer}H{node.head}" + ("" if node.kind == "attn_head_out" else f".{node.kind[0]}")
