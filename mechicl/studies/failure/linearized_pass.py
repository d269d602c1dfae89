"""One forward pass with its attention patterns and LayerNorm scales frozen, so that its heads are linear."""

from typing import Any

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.architecture import centred, fold_norm
from mechicl.model.hooked import HookedModel
from mechicl.studies.shared.cached_pass import CachedPass
from mechicl.studies.shared.positions import right_places
from mechicl.studies.shared.reference import Reference, once
from mechicl.studies.shared.scoring import BATCH
from mechicl.studies.shared.unembedding import folded_unembedding
from mechicl.task.episodes import Episodes

Stream = Float[Tensor, "n position d_model"]
Places = Float[Tensor, "n position"]


class LinearizedPass(CachedPass):
    """Parts of the residual stream can then be followed one at a time, and their effects add up.

    ``rival`` is the best label outside the context, and ``places`` marks the right label's positions.
    """

    def __init__(self, model: HookedModel, episodes: Episodes) -> None:
        self.episodes = episodes
        self.layers = range(model.cfg.n_layers)
        sites = ["hook_resid_pre", "ln1.hook_scale", "attn.hook_pattern", "hook_attn_out"]
        sites += [] if model.cfg.attn_only else ["ln2.hook_scale", "mlp.hook_pre", "mlp.hook_post", "hook_mlp_out"]
        names = ["hook_embed", "ln_final.hook_scale", *(f"blocks.{n}.{site}" for n in self.layers for site in sites)]
        super().__init__(model, episodes.tokens, names)
        self.weights, self.biases = folded_unembedding(model)
        self.scale = self.cache["ln_final.hook_scale"][:, -1, 0]
        self.right = episodes.labels[:, -1]
        self.rival = self.logits.scatter(1, episodes.answers, -torch.inf).argmax(dim=1)
        self.places = right_places(episodes).to(self.scale)
        self._level = self.logits[:, : model.sampler.layout.trained_labels].mean(dim=1)

    def at(self, layer: int, site: str) -> Tensor:
        return self.cache[f"blocks.{layer}.{site}"]

    def logit(self, labels: Int[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Less the mean logit of the trained labels."""
        return self.logits.gather(1, labels[:, None])[:, 0] - self._level

    def direct_logit(self, written: Float[Tensor, "n d_model"], labels: Int[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Direct logit attribution: what a vector in the query's last stream adds to these labels' logits."""
        return (written * self.weights[labels]).sum(dim=1) / self.scale

    def reach(self, layer: int, places: Places) -> Float[Tensor, "n head position"]:
        """The weight with which the query's heads read these places: their attention, over the scale there."""
        scaled = places / self.at(layer, "ln1.hook_scale")[..., 0]
        return self.at(layer, "attn.hook_pattern")[:, :, -1] * scaled[:, None]

    def ov_output(self, layer: int, places: Places, stream: Stream) -> Float[Tensor, "n head d_model"]:
        """What each head writes at the query for this part of the stream at these places."""
        block: Any = self.model.blocks[layer]
        read = self.reach(layer, places) @ stream
        values = einsum(read, fold_norm(block.ln1.w, block.attn.W_V), "n head model, head model d -> n head d")
        return centred(einsum(values, block.attn.W_O, "n head d, head d model -> n head model"))

    def heads_output(self, layer: int, stream: Stream) -> Stream:
        """What a layer's heads write at every position for this part of the stream."""
        block: Any = self.model.blocks[layer]
        read = stream / self.at(layer, "ln1.hook_scale")
        values = einsum(read, fold_norm(block.ln1.w, block.attn.W_V), "n key model, head model d -> n head key d")
        mixed = self.at(layer, "attn.hook_pattern") @ values
        return einsum(mixed, block.attn.W_O, "n head query d, head d model -> n query model")

    def head_shares(self) -> Float[Tensor, "layer head"]:
        """Each head's share of the copy. A head that works against it gets next to none."""
        written = [self.ov_output(layer, self.places, self.at(layer, "hook_resid_pre")) for layer in self.layers]
        logits = einsum(torch.stack(written), self.weights[self.right], "layer n head d, n d -> layer head")
        return (logits := logits.clamp(min=1e-12)) / logits.sum()


@once
def head_shares(reference: Reference) -> Float[Tensor, "layer head"]:
    return LinearizedPass(reference.model, reference.episodes[:BATCH]).head_shares()
