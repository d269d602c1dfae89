"""One head's queries and keys, as sums over what wrote to the stream."""

from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from probes.core.checks import Model, Unsupported, agree, require_finite
from probes.core.layers import weight_and_bias
from probes.core.logit_map import LogitMap
from probes.core.model_facts import has_mlps, head_norm, norm_of, refusal
from probes.core.rotary import Rotary
from probes.core.running import watch_until
from probes.core.sites import SITES, layer_parts
from probes.core.sublayers import AfterSublayer
from probes.core.weights import Norm, for_each_head

_NEED = "Attributing attention needs scores that are products of a query and a key, each a sum of the sources' outputs"


class Split(NamedTuple):
    """Summed over their sources, a query and a key multiply to the score: they are rotated and scaled."""

    query: Float[Tensor, "n source d_head"]
    keys: Float[Tensor, "n position source d_head"]
    scores: Float[Tensor, "n position"]
    attention: Float[Tensor, "n position"]


class HeadInputs:
    def __init__(self, model: Model, layer: int, head: int) -> None:
        self.model = model
        self.layer = layer
        self.head = head
        self.block = model.blocks[layer]
        self.norm = Norm.of(model) if getattr(self.block, "ln1", None) is not None else Norm(None, 0.0)
        self.has_positions = "hook_pos_embed" in model.hook_dict
        self.readers = {part: _Projection(model, layer, head, part) for part in "qk"}
        earlier = [f"L{index}{part}" for index in range(layer) for part in layer_parts(model)]
        self.sources = ["embedding", *(["position"] if self.has_positions else []), *earlier, "biases"]

    def split(self, tokens: Int[Tensor, "n position"], queries: Int[Tensor, " n"]) -> Split:
        """Runs the model only as far as this head, and checks the sums against its attention."""
        cache = self._cache(tokens)
        rows = torch.arange(len(tokens), device=tokens.device)
        attention = cache.pop("pattern")[rows, self.head, queries]
        require_finite(self.model, attention, "attention patterns")
        stream = cache[SITES["resid_pre"].hook_name(self.layer)]
        query, whole_query = self.readers["q"].split(self.norm, stream, cache, (rows[:, None], queries[:, None]))
        keys, whole_keys = self.readers["k"].split(self.norm, stream, cache, (slice(None), slice(None)))
        if not (agree(query.sum(dim=2), whole_query, 1e-3) and agree(keys.sum(dim=2), whole_keys, 1e-3)):
            raise refusal(self.model, _NEED)
        original = getattr(self.block.attn, "original_component", None)
        query = query * getattr(original, "scaling", query.shape[-1] ** -0.5)
        if rotary := Rotary.at_length(self.model, tokens.shape[1], query.shape[-1], self.layer):
            keys = rotary(keys.transpose(0, 1), 0).transpose(0, 1)
            query = rotary.select(queries)(query, 0)
        scores = einsum(query[:, 0].sum(dim=1), keys.sum(dim=2), "n d, n position d -> n position")
        capped = LogitMap(cap=getattr(original, "attn_logit_softcapping", None) or 0.0)(scores)
        if attention.shape != scores.shape or not _gives(capped, attention):
            raise refusal(self.model, _NEED)
        return Split(query[:, 0], keys, scores, attention)

    def _cache(self, tokens: Int[Tensor, "n position"]) -> dict[str, Tensor]:
        sites = ("z", "mlp_out") if has_mlps(self.model) else ("z",)
        names = [SITES[site].hook_name(layer) for layer in range(self.layer) for site in sites]
        names += [SITES["resid_pre"].hook_name(layer) for layer in (0, self.layer)]
        names += ["hook_pos_embed"] if self.has_positions else []
        last = SITES["pattern"].hook_name(self.layer)
        cache = watch_until(self.model, tokens, names, last)
        return cache | {"pattern": cache[last]}


def _gives(scores: Float[Tensor, "n position"], attention: Float[Tensor, "n position"]) -> bool:
    """On the scale of the scores, so that an error in a key with little attention shows too."""
    seen = attention > 1e-30
    ours = scores.masked_fill(~seen, -torch.inf).log_softmax(dim=1)
    return agree(ours.where(seen, 0), attention.log().where(seen, 0), 2e-3)


class _Projection:
    """What a head's query or key reads of each source."""

    def __init__(self, model: Model, layer: int, head: int, part: str) -> None:
        block = model.blocks[layer]
        weights, biases = for_each_head(block, part.upper())
        self.weight, self.bias = norm_of(model, block, "ln1").fold(weights[head], biases[head])
        self.after, width = head_norm(model, block.attn, part)
        if width > 1 and (width != len(self.bias) or self.after.gain is None or len(self.after.gain) != width):
            raise Unsupported("Attributing attention cannot split a norm over all heads at once: use patch_paths.")
        self.head_norm = Norm(("LN" if self.after.centres else "RMS") if width > 1 else None, Norm.of(model).eps)
        self.outputs = [weight_and_bias(earlier.attn, "O") for earlier in list(model.blocks)[:layer]]
        self.sublayers = [AfterSublayer.of(model, earlier, "attention") for earlier in range(layer)]
        pairs = zip(self.sublayers, self.outputs, strict=True)
        self.through_heads = [after.linear(W_O) @ self.weight for after, (W_O, _) in pairs]

    def split(
        self,
        norm: Norm,
        stream: Float[Tensor, "n position d_model"],
        cache: dict[str, Tensor],
        at: tuple[Tensor | slice, Tensor | slice],
    ) -> tuple[Float[Tensor, "n place source d_head"], Float[Tensor, "n place d_head"]]:
        """At some places: the sources' parts, and the whole as the real stream gives it."""
        first = cache[SITES["resid_pre"].hook_name(0)]
        outputs = [first]
        if "hook_pos_embed" in cache:
            positions = cache["hook_pos_embed"].expand_as(first)
            outputs = [first - positions, positions]
        parts = [output[at][:, :, None] @ self.weight for output in outputs]
        output_biases = torch.zeros_like(first[:1, :1])
        for layer, through in enumerate(self.through_heads):
            z = cache[SITES["z"].hook_name(layer)][at]
            if z.shape[2:] != through.shape[:2]:
                raise Unsupported("Attributing attention needs one output for each head: use patch_activations.")
            after = self.sublayers[layer]
            W_O, b_O = self.outputs[layer]
            size = after.norm.scale(z.flatten(2) @ W_O.flatten(0, 1) + b_O) if after.norm.kind else z.new_ones(1)
            parts.append(einsum(z, through, "n place head z, head z d -> n place head d") / size[..., None])
            output_biases = output_biases + after.linear(b_O) / size + after.shift
            if (name := SITES["mlp_out"].hook_name(layer)) in cache:
                parts.append(cache[name].view_as(stream)[at][:, :, None] @ self.weight)
        scale = norm.scale(stream[at])
        biases = output_biases @ self.weight / scale + self.bias
        split = torch.cat([torch.cat(parts, dim=2) / scale[..., None], biases[:, :, None]], dim=2)
        whole = stream[at] @ self.weight / scale + self.bias
        if self.head_norm.kind is None:
            return split, whole
        scale = self.head_norm.scale(whole)
        shift = 0.0 if self.after.shift is None else self.after.shift
        split = self.after.after(split) / scale[..., None]
        split[:, :, -1] += shift
        return split, self.after.after(whole) / scale + shift
