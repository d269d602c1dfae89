"""What a token would bring to the query's last stream, without running a prompt for it.

A prompt is reduced to two streams, one for the label's positions and one for the query. Each is its mean over some
shared prompts, plus what the token changes. The model's own layers carry that change, but for the attention, which
runs between groups of positions:

    shift(group)     = mean q · change in k + change in q · (mean k + change in k)
    attention(group) = softmax(log of a shared prompt's attention + shift), averaged over shared prompts
    change in z      = gain × the sum over groups of attention × (mean v + change in v), less its mean

A head's gain is the slope of its real output on that estimate, over the shared prompts. Rotary positions and the
token's effect on the other positions are left out. No accuracy enters.
"""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from probes.copying.measure import check_logits
from probes.copying.prompts import CopyingPrompts, CopyingTest
from probes.core.checks import check_precision
from probes.core.model_facts import refusal
from probes.core.running import Edit, run, watch
from probes.core.sites import SITES

_SHARED = 256
_ATTENTIONS = 32
_SPECIMENS = 8
_STREAMS = 2
"""The first two groups of positions have a stream that the token changes."""


class _Done(Exception):
    pass


class MeanField:
    """``final`` is the real last stream of each shared prompt, and ``noise`` is what the estimate misses of it.

    ``logits`` are the model's own on the first few of those prompts.
    """

    def __init__(self, test: CopyingTest) -> None:
        check_precision(test.model)
        self.model = test.model
        if any(hasattr(block.attn, gate) for block in self.model.blocks for gate in ("hook_q_gate", "gate")):
            raise refusal(self.model, "The forecast needs heads that put out their attention times their values")
        self.shared = test.prompts(test.draw(test.vocabulary, _SHARED))
        self.logits = run(self.model, self.shared.tokens[:_SPECIMENS])
        self._layers = range(self.model.cfg.n_layers)
        parts = [self._observe(batch) for batch in self.shared.batches()]
        self._real = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        self._mean = {key: value.mean(dim=0) for key, value in self._real.items()}
        self.final = self._real["resid_post", self._layers[-1]][:, 1]
        self._centres: dict[tuple[str, int], Tensor] = {}
        self._changes: dict[str, Tensor] = {}
        self._gains: dict[int, Tensor] = {}
        # The first call is on the shared prompts' own labels, and so fixes the centres and the gains.
        self.noise = self.final - self(self.shared.answers[:, 0])

    def __call__(self, ids: Int[Tensor, " token"]) -> Float[Tensor, "token d_model"]:
        """The query's last stream. The run stops there, short of the output layer."""
        found = []

        def stop(stream: Tensor) -> None:
            found.append(stream[:, 1])
            raise _Done

        edits: list[Edit] = [(SITES["resid_pre"].hook_name(0), self._enter)]
        for layer in self._layers:
            edits += [(self._hook(part, layer), partial(self._note, part, layer)) for part in "qkv"]
            edits.append((self._hook("z", layer), partial(self._attend, layer)))
            edits.append((self._hook("resid_post", layer), partial(self._leave, layer)))
        edits.append((self._hook("resid_post", self._layers[-1]), stop))
        with suppress(_Done):
            run(self.model, ids[:, None].repeat(1, _STREAMS), edits)
        return found[0]

    def _hook(self, site: str, layer: int) -> str:
        """Where queries and keys pass through a norm, the scores are products of what comes out of it."""
        name = SITES[site].hook_name(layer)
        return f"{name}_normed" if site in ("q", "k") and self._is_normed(site, layer) else name

    def _is_normed(self, part: str, layer: int) -> bool:
        return getattr(self.model.blocks[layer].attn, f"{part}_norm", None) is not None

    def _by_head(self, part: str, layer: int, x: Tensor) -> Float[Tensor, "n position shared d"]:
        """A norm's output has the layout that the norm reads: all heads side by side, or the heads first."""
        if not self._is_normed(part, layer):
            return x
        if x.ndim == 3:
            return x.unflatten(2, (-1, self.model.cfg.d_head))
        point = getattr(self.model.blocks[layer].attn, f"hook_{part}_normed")
        return x.transpose(1, 2) if getattr(point, "pos_dim", None) == 2 else x

    def _observe(self, batch: CopyingPrompts) -> dict[tuple[str, int], Tensor]:
        """For each prompt: activations by stream, attention by group, and the q, k and v behind that attention."""
        places = [(site, layer) for layer in self._layers for site in ("q", "k", "v", "pattern", "z", "resid_post")]
        names = {(site, layer): self._hook(site, layer) for site, layer in [("resid_pre", 0), *places]}
        logits, cache = watch(self.model, batch.tokens, names.values())
        check_logits(logits)
        groups = _groups(batch).to(logits)
        readers = F.normalize(groups[:, :_STREAMS], p=1, dim=2)
        by_layer: dict[int, dict[str, Tensor]] = defaultdict(dict)
        found = {}
        for (site, layer), name in names.items():
            if site in ("resid_pre", "resid_post", "z"):
                found[site, layer] = einsum(readers, cache[name], "n s p, n p ... -> n s ...")
            by_layer[layer][site] = self._by_head(site, layer, cache[name]) if site in ("q", "k") else cache[name]
        for layer, seen in by_layer.items():
            shapes = [seen[part].shape for part in "qkv"]
            heads, width = seen["z"].shape[2:]
            if any(shape[3:] != (width,) or heads % shape[2] for shape in shapes):
                raise refusal(self.model, "The forecast needs a q, k and v of one width for each head")
            weights = einsum(readers, seen["pattern"], groups, "n s q, n h q k, n g k -> n s h g q k")
            found["attention", layer] = weights.sum(dim=(4, 5))
            for part, summed in (("q", 5), ("k", 4), ("v", 4)):
                each = self._for_each_head(seen[part])
                found[part, layer] = einsum(weights.sum(dim=summed), each, "n s h g p, n p h d -> n s h g d")
        return found

    def _for_each_head(self, x: Float[Tensor, "n position shared d"]) -> Float[Tensor, "n position head d"]:
        return x.repeat_interleave(self.model.cfg.n_heads // x.shape[2], dim=2)

    def _centred(self, name: str, layer: int, x: Tensor) -> Tensor:
        if (name, layer) not in self._centres:
            self._centres[name, layer] = x.mean(dim=0)
        return x - self._centres[name, layer]

    def _enter(self, stream: Tensor) -> Tensor:
        return F.pad(self._centred("embedding", 0, stream[:, :1]), (0, 0, 0, 1)) + self._mean["resid_pre", 0]

    def _leave(self, layer: int, stream: Tensor) -> Tensor:
        return self._centred("stream", layer, stream) + self._mean["resid_post", layer]

    def _note(self, part: str, layer: int, activation: Tensor) -> None:
        activation = activation if part == "v" else self._by_head(part, layer, activation)
        self._changes[part] = self._for_each_head(self._centred(part, layer, activation))

    def _attend(self, layer: int, _: Tensor) -> Float[Tensor, "token stream head d_head"]:
        share = self._mean["attention", layer][..., None].clamp(min=1e-12)
        q, k, v = (self._mean[part, layer] / share for part in "qkv")
        dq, dk, dv = (self._changes[part] for part in "qkv")
        shift = einsum(dq, k, "t s h d, s h g d -> t s h g")
        shift[..., :_STREAMS] += einsum(q[:, :, :_STREAMS], dk, "s h g d, t g h d -> t s h g")
        shift[..., :_STREAMS] += einsum(dq, dk, "t s h d, t g h d -> t s h g")
        shift = self._centred("shift", layer, shift * self._scale(layer, q.shape[-1]))
        usual = self._real["attention", layer][:_ATTENTIONS].clamp(min=1e-9).log().permute(1, 2, 3, 0)
        attention = (usual + shift[..., None]).softmax(dim=3).mean(dim=4)
        z = einsum(attention, v, "t s h g, s h g d -> t s h d")
        z = self._centred("z", layer, z + einsum(attention[..., :_STREAMS], dv, "t s h g, t g h d -> t s h d"))
        if layer not in self._gains:
            agreement = ((self._real["z", layer] - self._mean["z", layer]) * z).sum(dim=(0, 3))
            self._gains[layer] = (agreement / (z.square().sum(dim=(0, 3)) + 1e-9)).clamp(0, 2)[..., None]
        return self._gains[layer] * z + self._mean["z", layer]

    def _scale(self, layer: int, d_head: int) -> float:
        """What the products of q and k are multiplied by. Most of transformers's layers state it."""
        attention = self.model.blocks[layer].attn
        if isinstance(stated := getattr(getattr(attention, "original_component", None), "scaling", None), float):
            return stated
        return d_head**-0.5 if getattr(self.model.cfg, "use_attn_scale", True) else 1.0


def _groups(batch: CopyingPrompts) -> Tensor:
    """``[prompt, group, position]``: the right label, the query, their cue, the other pair's two, and the start."""
    right = batch.right
    other = batch.labels & ~right
    query = (torch.arange(right.shape[1], device=right.device) == right.shape[1] - 1).expand_as(right)
    groups = torch.stack([right, query, right.roll(-1, dims=1), other, other.roll(-1, dims=1)], dim=1)
    return torch.cat([groups, ~groups.any(dim=1, keepdim=True)], dim=1)
