from matplotlib.figure import Figure

import mechicl
import probes
from mechicl.task.patterns import position_groups


def test_a_line_style_and_a_role_s_colour_mean_the_same_in_every_diagram():
    model = mechicl.load("omniglot-zipf-2l")
    graph = probes.Graph.of(model, 17, position_groups())
    pairs = mechicl.sample_pairs(model, "swap-labels", 4)
    scores = probes.attribute_edges(model, *pairs.arguments, graph, steps=0)
    roles = {"first": ["L0H1"], "second": ["L1H0"]}
    looks = []
    last = probes.Edge("L1H0", "logits", "query")
    for edges in ([last], [last, probes.Edge("L0H1", "L1H0.k", "label")]):
        probes.Circuit(graph, graph.mask(edges), scores).draw(ax := Figure().subplots(), roles=roles)
        key = dict(
            zip((text.get_text() for text in ax.get_legend().texts), ax.get_legend().legend_handles, strict=True)
        )
        looks.append((key["at query"]._unscaled_dash_pattern, key["second"].get_facecolor()))
    assert looks[0] == looks[1]
