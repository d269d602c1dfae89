from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.bezier import BezierSegment
from tiny_models import build, prompts

import probes
from probes.circuits.layout import Node, lay_out


@pytest.fixture(scope="module")
def circuit():
    lm = build("classic")
    graph = probes.Graph.of(lm, 5, {"early": torch.arange(5) < 4, "last": torch.arange(5) == 4})
    whole = probes.Circuit(graph, graph.exists, probes.attribute_edges(lm, *prompts(), graph, steps=0))
    return replace(whole, mask=graph.connected(whole.strongest(40)))


def boxes(figure):
    return {text.get_text(): text for text in figure.axes[0].texts}


def test_a_diagram_has_a_box_for_each_part_and_none_overlap(circuit, tmp_path):
    found = boxes(circuit.plot(tmp_path / "circuit.svg"))
    assert {edge.source for edge in circuit.graph.edges(circuit.mask)} - {"embed"} | {"logits"} <= found.keys()
    extents = [text.get_window_extent() for text in found.values()]
    assert not any(one.overlaps(other) for at, one in enumerate(extents) for other in extents[:at])
    assert found["logits"].get_position()[1] > found["L1MLP"].get_position()[1] > found["L0MLP"].get_position()[1]
    assert (tmp_path / "circuit.svg").stat().st_size


def test_heads_of_one_role_are_merged_on_request(circuit, tmp_path):
    roles = {'$\\x$ "<match>': ["L0MLP", "L1MLP"]}
    assert "L1MLP" in boxes(circuit.plot(roles=roles))
    [merged] = [label for label in boxes(circuit.plot(tmp_path / "a.png", roles=roles, merge=True)) if "L1MLP" in label]
    assert "<match>" in merged
    assert boxes(replace(circuit, mask=circuit.graph.mask([])).plot()).keys() == {"logits"}
    with pytest.raises(probes.ProbeError, match="no head or MLP"):
        circuit.plot(roles={"L1H6": "induction"})


def test_a_diagram_cut_to_its_strongest_arrows_has_no_dead_end(circuit):
    for most in (1, 4, 9):
        arrows = circuit._diagram(None, False, most)._arrows
        assert 0 < len(arrows) <= most
        assert {arrow.head.name for arrow in arrows} - {arrow.tail.name for arrow in arrows} == {"logits"}


@settings(max_examples=25)
@given(
    st.lists(st.builds(Node, st.floats(30, 150), st.floats(20, 60), st.integers(0, 4)), min_size=7, max_size=7),
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=12),
)
def test_an_arrow_joins_its_boxes_and_crosses_none(nodes, arrows):
    layout = lay_out(nodes, arrows)
    centres = np.array(layout.centres)
    halves = np.array([(node.width, node.height) for node in nodes]) / 2
    for (tail, head), curve in zip(arrows, layout.curves, strict=True):
        for end, box in ((curve[0], tail), (curve[-1], head)):
            assert (abs(end - centres[box]) <= halves[box] + 1e-6).all()
        for start in range(0, len(curve) - 2, 3):
            points = BezierSegment(curve[start : start + 4])(np.linspace(0, 1, 20))
            assert not (abs(points[:, None] - centres) < halves - 1e-6).all(axis=2).any()
