"""Every probe that reads activations, on one episode."""

from collections.abc import Callable

import probes
from mechicl.model.clamps import LIFT, Clamping
from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.studies.attribution.study import attribute_pixels
from mechicl.studies.patching.study import patch_components
from mechicl.studies.prediction.study import OwnEpisode
from mechicl.studies.shared.heads import head_scores
from mechicl.task.patterns import PATTERNS, position_groups

_ABLATED = (0, 1, 2, 4, 8)
_FROM_STREAM = ("logit-attribution", "logit-lens")


def probe_episode(model: HookedModel, episode: OwnEpisode) -> dict[str, probes.Result]:
    """By the name of its figure. The counterfactual swaps the right label and the wrong one."""
    tokens = episode.tokens
    answers = episode.answers
    pairs = episode.pairs
    results = {f"attention-{name}": head_scores(model, episode, name).select(measure="score") for name in PATTERNS}
    induction = results["attention-induction"].to_frame().nlargest(max(_ABLATED), "value")
    heads = [f"L{row.layer}H{row.head}" for row in induction.itertuples()]
    sizes = [size for size in _ABLATED if size < len(heads)] + [len(heads)]
    graph = probes.Graph.of(model, model.cfg.n_ctx, position_groups(length=model.cfg.n_ctx))
    results["patch-components"] = patch_components(model, pairs)
    others: dict[str, Callable[[], probes.Result]] = {
        "patch-stream": lambda: probes.patch_activations(model, *pairs.arguments, "resid_pre"),
        "patch-paths": lambda: probes.patch_paths(model, *pairs.arguments),
        "ablation": lambda: probes.ablation_curve(model, tokens, answers, heads, sizes=sizes, mode="zero"),
        "edges": lambda: probes.attribute_edges(model, *pairs.arguments, graph),
        "logit-attribution": lambda: probes.attribute_logits(model, tokens, answers),
        "logit-lens": lambda: probes.logit_lens(model, tokens, answers),
        "tokens": lambda: probes.attribute_tokens(model, tokens, answers, steps=64),
        "pixels": lambda: attribute_pixels(model, episode.images, episode.labels, answers),
    }
    hint = f" A clamp is no part of the weights: {LIFT}." if model.config.clamp else ""
    for name, run in others.items():
        if name in _FROM_STREAM and Clamping(model.config.clamps).copy:
            say(f"The probe {name} is left out, since the copy clamp takes the labels past the stream.{hint}")
            continue
        try:
            results[name] = run()
        except probes.ProbeError as refusal:
            say(f"The probe {name} is left out. {refusal}{hint}")
    return results
