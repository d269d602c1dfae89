"""The steps at which an answer from the context can be lost.

The *favoured* label is the one that the induction heads attend to most, each weighted by its strength, and
``attention`` is the share that it gets. ``abstention`` is the share that goes to no label. The *leading* label is the
context's label with the highest logit. The model answers from its context if that label's margin is positive:

    copy   = alignment × output norm
    margin = copy + bias − best rival

The output norm is the length of the label's output weights, and the alignment their cosine with the query's last
stream. The final LayerNorm is folded into the weights, with the length that it gives every stream, so the output norm
is the most logits that a copy can bring. Logits are measured from the average trained label's.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.studies.failure.names import Factor, Sum
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Logits, Values
from mechicl.studies.shared.unembedding import folded_unembedding
from probes import record, shapley_values

_LAST_STREAM = "ln_final.hook_normalized"
_OF_THE_MARGIN = Factor.ALIGNMENT, Factor.OUTPUT_NORM, Factor.BIAS, Factor.BEST_RIVAL


@dataclass(frozen=True)
class Pass:
    """One forward pass. ``stream`` is the query's last, normalised. ``attention`` is the ``favoured`` label's."""

    context: Int[Tensor, "n pair"]
    logits: Logits
    stream: Float[Tensor, "n d_model"]
    favoured: Int[Tensor, " n"]
    attention: Float[Tensor, " n"]
    abstention: Float[Tensor, " n"]

    @classmethod
    def of(cls, reference: Reference, tokens: Int[Tensor, "n position"]) -> "Pass":
        weights = _head_weights(reference)
        patterns = {layer: f"blocks.{layer}.attn.hook_pattern" for layer in range(len(weights)) if weights[layer].any()}
        logits, cache = record(reference.model, tokens, [_LAST_STREAM, *patterns.values()])
        context = tokens[:, 1::2]
        by_layer = [weights[layer] @ cache[name][:, :, -1, 1::2] for layer, name in patterns.items()]
        to_pairs = torch.stack(by_layer).sum(dim=0)
        same_label = context[:, :, None] == context[:, None]
        attention, slot = (to_pairs[:, None] * same_label).sum(dim=2).max(dim=1)
        favoured = context.gather(1, slot[:, None])[:, 0]
        return cls(context, logits, cache[_LAST_STREAM][:, -1], favoured, attention, 1 - to_pairs.sum(dim=1))


def _head_weights(reference: Reference) -> Float[Tensor, "layer head"]:
    """In a model without induction heads, all heads count alike."""
    model = reference.model
    strengths = reference.induction_strengths or dict.fromkeys(model.all_head_labels(), 1.0)
    weights = model.W_E.new_tensor([strengths.get(head, 0.0) for head in model.all_head_labels()])
    return (weights / weights.sum()).view(model.cfg.n_layers, -1)


def factors(reference: Reference, run: Pass) -> Values:
    """Each `Factor` for each episode, and then their copy and their margin."""
    weights, biases = folded_unembedding(reference.model)
    leading = run.context.gather(1, run.logits.gather(1, run.context).argmax(dim=1, keepdim=True))[:, 0]
    level = run.logits[:, : reference.layout.trained_labels].mean(dim=1)
    found: Values = {
        Factor.ATTENTION: run.attention,
        Factor.ABSTENTION: run.abstention,
        Factor.ALIGNMENT: F.cosine_similarity(run.stream, weights[leading]),
        Factor.OUTPUT_NORM: weights[leading].norm(dim=1) * run.stream.norm(dim=1),
        Factor.BIAS: biases[leading],
        Factor.BEST_RIVAL: run.logits.scatter(1, run.context, -torch.inf).amax(dim=1) - level,
    }
    return found | {Sum.COPY: _copy(found), Sum.MARGIN: _margin(found)}


def _copy(f: Mapping[str, Tensor]) -> Float[Tensor, " n"]:
    return f[Factor.ALIGNMENT] * f[Factor.OUTPUT_NORM]


def _margin(f: Mapping[str, Tensor]) -> Float[Tensor, " n"]:
    return _copy(f) + f[Factor.BIAS] - f[Factor.BEST_RIVAL]


def shortfall(ours: Values, reference: Values) -> Values:
    """The Shapley value of each factor in the reference's margin less ours, and their total, which is that difference.

    Attention and abstention act through the alignment, so they have no part of their own.
    """
    parts = shapley_values(_margin, {name: ours[name] for name in _OF_THE_MARGIN}, reference)
    return parts | {Sum.TOTAL: torch.stack([*parts.values()]).sum(dim=0)}
