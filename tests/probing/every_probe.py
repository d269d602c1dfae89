"""One call of each probe that needs no value back from the device."""

import probes
from mechicl.studies.shared.heads import head_scores
from mechicl.task.patterns import position_groups


def every_probe(model, pairs):
    clean, _, answers = pairs.arguments
    graph = probes.Graph.of(model, 17, position_groups())
    return [
        *(probes.patch_activations(model, *pairs.arguments, site) for site in ("resid_pre", "z", "pattern", "mlp_out")),
        probes.patch_activations(model, *pairs.arguments, "k", method="plain", metric="kl", normalize=True, layers=1),
        probes.patch_paths(model, *pairs.arguments, "L2H1", "k"),
        probes.ablate(model, clean, answers, ["L0H1", "L1MLP", "L2N5"]),
        probes.ablation_curve(model, clean, answers, ["L0H1", "L1H1"], mode="resample", random_groups=1),
        *(probes.attribute_logits(model, clean, answers, by) for by in ("head", "neuron", "position")),
        probes.logit_lens(model, clean, answers),
        probes.attribute_edges(model, *pairs.arguments, graph, steps=1),
        probes.patch_edges(model, *pairs.arguments, graph, {"all": graph.exists}, normalize=False),
        probes.composition_scores(model, "k"),
        probes.copying_scores(model),
        head_scores(model, pairs.clean, "induction"),
    ]
