"""The right token's margin over its best rival, split exactly into the factors of the copy and the terms beside it.

    copy   = attention × copy length × alignment × output norm ÷ final scale
    margin = copy + query's MLPs + other heads + bias − best rival

The copy is the direct logit attribution of what the induction heads read at the right label's positions. Their output
for each unit of their mean attention is the copy vector, and alignment is its cosine with the token's output weights.
Logits are measured from their mean over the vocabulary.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from probes.copying.measure import outcomes
from probes.copying.prompts import CopyingPrompts
from probes.core.checks import Model, check_precision, holds
from probes.core.layers import weight_and_bias
from probes.core.model_facts import has_mlps, norm_of, refusal
from probes.core.running import watch
from probes.core.sites import SITES, parse_components
from probes.core.sublayers import AfterSublayer
from probes.core.weights import AttentionWeights, Norm

FACTORS = (
    "attention",
    "copy length",
    "alignment",
    "output norm",
    "final scale",
    "query's MLPs",
    "other heads",
    "bias",
    "best rival",
)
SOURCES = ("embedding", "earlier heads", "earlier MLPs")
"""Of the stream that the heads read at the label. The first includes any position embedding."""
_TINY = 1e-12


def margin(f: Mapping[str, Tensor]) -> Float[Tensor, " n"]:
    copy = f["attention"] * f["copy length"] * f["alignment"] * f["output norm"] / f["final scale"]
    return copy + f["query's MLPs"] + f["other heads"] + f["bias"] - f["best rival"]


class Factoring:
    def __init__(self, model: Model, heads: list[str]) -> None:
        check_precision(model)
        self._model = model
        self._norm = Norm.of(model)
        self._heads = parse_components(model, heads)
        self._weights = {layer: AttentionWeights.of(model, model.blocks[layer]) for _, layer, _ in self._heads}
        self._after = {layer: AfterSublayer.of(model, layer, "attention") for layer in self._weights}
        W_U, b_U = weight_and_bias(model, "U")
        self._W_U, self._b_U = norm_of(model, model, "ln_final").fold(
            W_U - W_U.mean(dim=1, keepdim=True), b_U - b_U.mean()
        )

    def __call__(self, batch: CopyingPrompts) -> tuple[Tensor, Tensor, Tensor]:
        """For each prompt, along the last axis: the ``FACTORS``, the copy's logits by ``SOURCES``, and the outcomes."""
        model = self._model
        norm = self._norm
        layers = range(model.cfg.n_layers)
        right = batch.answers[:, 0]
        sites = ["resid_pre", "pattern", "z", "attn_out", "resid_post", *["mlp_out"] * has_mlps(model)]
        logits, cache = watch(model, batch.tokens, [SITES[site].hook_name(at) for site in sites for at in layers])

        def seen(site: str, layer: int) -> Tensor:
            return cache[SITES[site].hook_name(layer)]

        def total(site: str, before: int) -> Tensor:
            parts = (seen(site, layer) for layer in range(before) if site in sites)
            return sum(parts, torch.zeros_like(seen("resid_pre", 0)))

        inputs = {
            layer: torch.stack([seen("resid_pre", 0), total("attn_out", layer), total("mlp_out", layer)])
            for layer in self._weights
        }
        written = logits.new_zeros(())
        attention = logits.new_zeros(())
        for _, layer, head in self._heads:
            looks = seen("pattern", layer)[:, head, -1] * batch.right
            weights = self._weights[layer]
            has_norm = getattr(model.blocks[layer], "ln1", None) is not None
            reach = looks / norm.scale(seen("resid_pre", layer))[..., 0] if has_norm else looks
            read = einsum(inputs[layer], reach, "part n p d, n p -> part n d")
            after = self._after[layer]
            share = after.linear(read @ weights.per_head[2, head] @ weights.W_O[head])
            whole = seen("z", layer)[:, -1].flatten(1) @ weights.W_O.flatten(0, 1) + weights.b_O
            written = written + norm.centre(share / after.norm.scale(whole))
            attention = attention + looks.sum(dim=1) / len(self._heads)
        output = self._W_U.T[right]
        scale = norm.scale(seen("resid_post", layers[-1])[:, -1])
        sources = torch.linalg.vecdot(written, output / scale)
        mlps = torch.linalg.vecdot(total("mlp_out", len(layers))[:, -1], output / scale)
        heads = torch.linalg.vecdot(total("attn_out", len(layers))[:, -1], output / scale)
        # The query's own embedding writes next to nothing, and is counted with the other heads.
        rest = heads - sources.sum(dim=0) + torch.linalg.vecdot(seen("resid_pre", 0)[:, -1], output / scale)
        centred = logits - logits.mean(dim=1, keepdim=True)
        attention = attention.clamp(min=_TINY)
        error = sources.sum(dim=0) + mlps + rest + self._b_U[right] - centred.gather(1, right[:, None])[:, 0]
        if not holds(error.abs() <= 1e-3 * logits.abs().amax().clamp(min=1)):
            raise refusal(model, "Taking the copy apart needs logits that are a sum of the components' outputs")
        copy = written.sum(dim=0)
        length = copy.norm(dim=1) / attention
        alignment = F.cosine_similarity(copy, output)
        rival = centred.scatter(1, right[:, None], -torch.inf).amax(dim=1)
        bias = self._b_U[right]
        factors = torch.stack([attention, length, alignment, output.norm(dim=1), scale[:, 0], mlps, rest, bias, rival])
        return factors, sources, outcomes(logits, batch.answers)
