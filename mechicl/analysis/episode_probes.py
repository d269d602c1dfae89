"""Every probe that reads activations, on one episode."""

import probes
from mechicl.analysis.attribution import attribute_pixels
from mechicl.analysis.heads import head_scores
from mechicl.analysis.patching import patch_components
from mechicl.analysis.prediction import OwnEpisode
from mechicl.episodes.batch import POSITIONS
from mechicl.episodes.patterns import PATTERNS, position_groups
from mechicl.model.hooked import HookedModel

_ABLATED = (0, 1, 2, 4, 8)


def probe_episode(model: HookedModel, episode: OwnEpisode) -> dict[str, probes.Result]:
    """By the name of its figure. The counterfactual swaps the right label and the wrong one."""
    tokens, answers, pairs = episode.tokens, episode.answers, episode.pairs
    results = {f"attention-{name}": head_scores(model, episode, name).select(measure="score") for name in PATTERNS}
    induction = results["attention-induction"].to_frame().nlargest(max(_ABLATED), "value")
    heads = [f"L{row.layer}H{row.head}" for row in induction.itertuples()]
    return results | {
        "patch-components": patch_components(model, pairs),
        "patch-stream": probes.patch_activations(model, *pairs.arguments, "resid_pre"),
        "patch-paths": probes.patch_paths(model, *pairs.arguments),
        "ablation": probes.ablation_curve(model, tokens, answers, heads, sizes=_ABLATED, mode="zero"),
        "edges": probes.attribute_edges(model, *pairs.arguments, probes.Graph.of(model, POSITIONS, position_groups())),
        "logit-attribution": probes.attribute_logits(model, tokens, answers),
        "logit-lens": probes.logit_lens(model, tokens, answers),
        "tokens": probes.attribute_tokens(model, tokens, answers, steps=64),
        "pixels": attribute_pixels(model, episode.images, episode.labels, answers),
    }
