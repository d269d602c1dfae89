"""Many queries after one context, for little more than the price of one episode.

Attention is causal, so a context's activations do not depend on its query. The queries are laid after it, each with the
last position's code, and each is kept from seeing the others.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from mechicl.model.architecture import has_hooks
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.studies.shared.scoring import in_batches
from mechicl.task.episodes import interleave
from mechicl.task.sampler import Sampler

_CONTEXTS_AT_ONCE = 64


@dataclass(frozen=True)
class Contexts:
    """Contexts of two classes, each with several queries. ``sides`` says which class an image is of: 0 or 1."""

    images: Int[Tensor, "n pair"]
    sides: Int[Tensor, "n pair"]
    queries: Int[Tensor, "n query"]

    @classmethod
    def draw(cls, sampler: Sampler, classes: range, n: int, query_sides: list[int], rng: Generator) -> "Contexts":
        """As in an ICL episode, no query is one of its context's images."""
        pairs = sampler.pairs
        episodes = sampler.icl(n, rng, classes, range(2), 2, pairs)
        shown = episodes.classes[:, :-1]
        first = episodes.classes[:, -1:]
        sides = (shown != first).long()
        both = torch.cat([first, shown.gather(1, sides.argmax(dim=1, keepdim=True))], dim=1)
        asked = both[:, query_sides]
        images = episodes.tokens[:, :-1:2]
        return cls(images, sides, _other_images(sampler, asked, images, rng))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> "Contexts":
        return Contexts(self.images[rows], self.sides[rows], self.queries[rows])


def _other_images(
    sampler: Sampler, classes: Int[Tensor, "n query"], shown: Int[Tensor, "n pair"], rng: Generator
) -> Int[Tensor, "n query"]:
    """Different images while they last. A class with no others gives one that is shown."""
    places = torch.arange(sampler.max_images, device=classes.device)
    tokens = sampler.starts[classes][..., None] + places
    absent = places >= sampler.counts[classes][..., None]
    taken = (tokens[..., None] == shown[:, None, None]).any(dim=-1)
    keys = torch.rand(len(classes), 1, len(places), generator=rng, device=classes.device)
    decks = (keys + taken + 2 * absent).argsort(dim=-1)
    free = (~taken & ~absent).sum(dim=-1).clamp(min=1)
    earlier = (classes[:, :, None] == classes[:, None]).tril(-1).sum(dim=-1)
    return tokens.gather(-1, decks.gather(-1, (earlier % free)[..., None]))[..., 0]


@torch.no_grad()
def three_logits(
    model: HookedModel, contexts: Contexts, labels: Int[Tensor, "n 2"], activity: str
) -> Float[Tensor, "n query 3"]:
    """The logits of the two sides' ``labels``, and of the best label outside the context."""

    def read(images: Tensor, sides: Tensor, queries: Tensor, pair: Tensor) -> Float[Tensor, "n query 3"]:
        tokens = interleave(torch.cat([images, queries[:, :1]], dim=1), pair.gather(1, sides))
        logits = logits_of_queries(model, tokens[:, :-1], queries)
        shown = pair[:, None].expand(-1, queries.shape[1], -1)
        own = logits.gather(2, shown)
        advance(len(images))
        return torch.cat([own, logits.scatter_(2, shown, -torch.inf).amax(dim=2, keepdim=True)], dim=2)

    with progress(activity, len(contexts)) as advance:
        return in_batches(read, contexts.images, contexts.sides, contexts.queries, labels, size=_CONTEXTS_AT_ONCE)


def logits_of_queries(
    model: HookedModel, context: Int[Tensor, "n position"], queries: Int[Tensor, "n query"]
) -> Float[Tensor, "n query label"]:
    """Hooks and clamps may expect whole episodes, so a model with any runs those. That is also the reference."""
    if has_hooks(model) or model.config.clamps:
        return torch.stack([model.query_logits(torch.cat([context, query], dim=1)) for query in queries.split(1, 1)], 1)
    width = context.shape[1]
    count = queries.shape[1]
    positions = torch.arange(width + count, device=context.device)
    stream = model.token_vectors(torch.cat([context, queries], dim=1)) + model.W_pos[positions.clamp(max=width)]
    other_query = (positions >= width) & (positions != positions[:, None])

    def hide(scores: Float[Tensor, "n head query key"], hook: object) -> Float[Tensor, "n head query key"]:
        return scores.masked_fill_(other_query, -torch.inf)

    layers = model.cfg.n_layers
    with model.hooks([(f"blocks.{layer}.attn.hook_attn_scores", hide) for layer in range(layers)]):
        stream = model(stream, start_at_layer=0, stop_at_layer=layers)
    return model.unembed(model.ln_final(stream[:, width:]))
