"""Why the commonest labels lower the induction score: activation patching from the same images under middle labels."""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.model.sampling import sample_pairs
from mechicl.studies.conflict.presence import class_bands
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import Edit, in_batches
from mechicl.task.episodes import Episodes
from mechicl.task.patterns import pattern_score
from probes import record

PATCHES = {
    "embedding_norm": "the length of the labels' embeddings",
    "earlier_attention": "where earlier heads attend from the labels",
    "earlier_mlps": "what earlier MLPs write at the labels",
    "key_scale": "the LayerNorm scale before the induction heads, at the labels",
    "keys": "the induction heads' keys",
    "queries": "the induction heads' queries",
}


@dataclass(frozen=True)
class Patching:
    """The induction heads' mean score on one set of images, under ``common`` labels and under ``middle`` ones.

    ``patched`` has the score under common labels, with each of `PATCHES` taken from the run with middle labels. In
    ``controls`` it is taken from a run with two other common labels.
    """

    common: Estimate
    middle: Estimate
    patched: dict[str, Estimate]
    controls: dict[str, Estimate]

    def restored(self, patch: str) -> float:
        """The share of the lost score that the patch brings back."""
        return (self.patched[patch].value - self.common.value) / (self.middle.value - self.common.value)


@dataclass(frozen=True)
class Match:
    """``own`` shows the ten commonest classes in conflict, and ``held_out`` shows held-out images."""

    heads: list[str]
    own: Patching
    held_out: Patching


def measure_match(reference: Reference, n: int) -> Match | None:
    """None without induction heads."""
    if not reference.induction_heads:
        return None
    model = reference.model
    layout = reference.layout
    seed = reference.seed + 1
    band = Band.at(layout, layout.commonest_ranks())
    middle = reference.band.episodes(model, n, seed).answers
    other_common = band.episodes(model, n, seed + 1).answers
    patches = [patch for patch in PATCHES if _hooks(reference, patch)]

    def patching(episodes: Episodes, kind: str) -> Patching:
        bootstrap = Bootstrap(episodes, layout, kind, seed)

        def mean(patch: str | None, run: Episodes, source: Episodes) -> Estimate:
            return bootstrap.mean(in_batches(partial(_induction_score, reference, patch), run, source))

        under_middle = episodes.relabelled(middle)
        under_common = episodes.relabelled(other_common)
        return Patching(
            common=mean(None, episodes, episodes),
            middle=mean(None, under_middle, under_middle),
            patched={patch: mean(patch, episodes, under_middle) for patch in patches},
            controls={patch: mean(patch, episodes, under_common) for patch in patches},
        )

    own = sample_pairs(model, "conflict", n, seed=seed, class_ranks=class_bands(layout)[0]).corrupt
    return Match(reference.induction_heads, patching(own, "conflict"), patching(band.episodes(model, n, seed), "icl"))


def _hooks(reference: Reference, patch: str) -> list[str]:
    """Earlier means before the last layer with induction heads. No patch sets those heads' own attention."""
    own = list(reference.induction_masks)
    earlier = range(max(own))
    return {
        "embedding_norm": ["hook_embed"],
        "earlier_attention": [f"blocks.{layer}.attn.hook_pattern" for layer in earlier],
        "earlier_mlps": [f"blocks.{layer}.hook_mlp_out" for layer in earlier if not reference.model.cfg.attn_only],
        "key_scale": [f"blocks.{layer}.ln1.hook_scale" for layer in own],
        "keys": [f"blocks.{layer}.attn.hook_k" for layer in own],
        "queries": [f"blocks.{layer}.attn.hook_q" for layer in own],
    }[patch]


def _patch(patch: str, source: Tensor, activation: Tensor) -> Tensor:
    if patch in ("keys", "queries"):
        return source
    if patch == "embedding_norm":
        return activation * source.norm(dim=-1, keepdim=True) / activation.norm(dim=-1, keepdim=True)
    patched = activation.clone()
    patched[..., 1::2, :] = source[..., 1::2, :]
    return patched


def _induction_score(
    reference: Reference, patch: str | None, episodes: Episodes, source: Episodes
) -> Float[Tensor, " n"]:
    """The mean over the induction heads, with the ``patch`` taken from the ``source``."""
    model = reference.model
    heads = {f"blocks.{layer}.attn.hook_pattern": mask for layer, mask in reference.induction_masks.items()}
    edits: list[Edit] = []
    if patch:
        taken = record(model, source.tokens, _hooks(reference, patch))[1]
        edits = [(hook, partial(_patch, patch, activation)) for hook, activation in taken.items()]
    cache = record(model, episodes.tokens, heads, edits)[1]
    attention = torch.cat([cache[hook][:, mask] for hook, mask in heads.items()], dim=1).mean(dim=1)
    return pattern_score(attention, episodes, "induction")
