"""The right label's margin over its best rival, split exactly into the factors of the copy and the terms beside it.

    content = embedding norm × OV gain × V-composition × alignment + earlier heads + earlier MLPs
    copy    = attention × content ÷ label's LN scale × output norm ÷ final LN scale
    margin  = copy + query's MLPs + bias + the rest − best rival

The copy is the direct logit attribution of what all heads read at the right label's positions, but for the position
code. Attention and the label's LayerNorm scale are means over the heads, weighted by their shares of the copy under
the reference labels. The content follows from what the heads really wrote, so the product is exact in every episode.

Earlier heads write the label's own embedding to its position again, and later heads read that into their values.
V-composition is the factor by which this lengthens the copy vector. All else that earlier heads add is a term.
"""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.model.architecture import centred
from mechicl.studies.failure.linearized_pass import LinearizedPass, head_shares
from mechicl.studies.failure.names import Factor
from mechicl.studies.shared.reference import Reference, once
from mechicl.studies.shared.scoring import Values, in_batches
from probes import shapley_values

_DIVISORS = (Factor.LABEL_SCALE, Factor.FINAL_SCALE)
_TINY = 1e-12


def factors(run: LinearizedPass, shares: Float[Tensor, "layer head"]) -> Values:
    """Each `Factor` for each episode. `margin` puts them together again."""
    embedded = run.cache["hook_embed"] * run.places[..., None]
    own = embedded
    from_heads = torch.zeros_like(embedded)
    from_mlps = torch.zeros_like(embedded)
    written = embedded.new_zeros(())
    attention = embedded.new_zeros(())
    reach = embedded.new_zeros(())
    for layer in run.layers:
        parts = embedded, own, from_heads - (own - embedded), from_mlps
        written = written + torch.stack([run.ov_output(layer, run.places, part).sum(dim=1) for part in parts])
        attention = (
            attention + (run.at(layer, "attn.hook_pattern")[:, :, -1] @ run.places[..., None])[..., 0] @ shares[layer]
        )
        reach = reach + run.reach(layer, run.places).sum(dim=2) @ shares[layer]
        own = own if layer == run.layers[-1] else own + run.heads_output(layer, own)
        from_heads = from_heads + run.at(layer, "hook_attn_out")
        from_mlps = from_mlps if run.model.cfg.attn_only else from_mlps + run.at(layer, "hook_mlp_out")
    output = run.weights[run.right]
    length = centred(embedded.sum(dim=1)).norm(dim=1) / run.places.sum(dim=1)
    attention, reach, length = (each.clamp(min=_TINY) for each in (attention, reach, length))
    along = (written * output).sum(dim=2) / output.norm(dim=1).clamp(min=_TINY)
    direct, whole = written[:2].norm(dim=2).clamp(min=_TINY)
    found: Values = {
        Factor.EMBEDDING_NORM: length,
        Factor.V_COMPOSITION: whole / direct,
        Factor.EARLIER_HEADS: along[2] / reach,
        Factor.EARLIER_MLPS: along[3] / reach,
        Factor.LABEL_SCALE: attention / reach,
        Factor.ATTENTION: attention,
        Factor.OV_GAIN: direct / reach / length,
        Factor.ALIGNMENT: along[1] / whole,
        Factor.OUTPUT_NORM: output.norm(dim=1),
        Factor.FINAL_SCALE: run.scale,
        Factor.QUERY_MLPS: run.direct_logit(from_mlps[:, -1], run.right),
        Factor.BIAS: run.biases[run.right],
    }
    rest = run.logit(run.right) - copy(found) - found[Factor.QUERY_MLPS] - found[Factor.BIAS]
    return found | {Factor.REST: rest, Factor.BEST_RIVAL: run.logit(run.rival)}


@once
def reference_factors(reference: Reference, n: int) -> Values:
    """Under the reference labels, on the episodes that results come from."""
    episodes = reference.band.episodes(reference.model, n, reference.seed + 1)
    return in_batches(lambda part: factors(LinearizedPass(reference.model, part), head_shares(reference)), episodes)


def copy(f: Mapping[str, Tensor]) -> Float[Tensor, " n"]:
    own = f[Factor.EMBEDDING_NORM] * f[Factor.OV_GAIN] * f[Factor.V_COMPOSITION] * f[Factor.ALIGNMENT]
    content = own + f[Factor.EARLIER_HEADS] + f[Factor.EARLIER_MLPS]
    return f[Factor.ATTENTION] * content / f[Factor.LABEL_SCALE] * f[Factor.OUTPUT_NORM] / f[Factor.FINAL_SCALE]


def margin(f: Mapping[str, Tensor]) -> Float[Tensor, " n"]:
    """The right label's logit, less that of the best label outside the context."""
    return copy(f) + f[Factor.QUERY_MLPS] + f[Factor.BIAS] + f[Factor.REST] - f[Factor.BEST_RIVAL]


def shortfall(ours: Values, reference: Values) -> Values:
    """The Shapley value of each factor in the reference's margin less ours. They add up to that difference."""
    return shapley_values(margin, {name: ours[name] for name in Factor}, reference, _DIVISORS)
