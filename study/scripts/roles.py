"""Scrub each role of the 12-layer circuit, and then all at once, on four kinds of episode.

A role is a claim about what some activations carry. They are swapped between all tokens at the same position that agree
in that. So that such donors exist, and differ in all else, each batch draws its episodes from a few classes and labels.
"""

import argparse
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

import probes
from mechicl import HookedModel, load
from mechicl.progress import progress
from mechicl.seeds import stream
from mechicl.studies.shared.intervals import Estimate, mean_of
from mechicl.studies.shared.scoring import score_episodes
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.sampler import Sampler
from study.scripts.results import write_result

FORMAT = 1
SEED = 2
KINDS = "icl", "label_only", "flipped", "bursty"
_BATCHES = 8
_EPISODES = 256
_POOL = 8
_CONTEXT_IMAGES = 5
_QUERY_IMAGES = 2
_IMAGES = slice(0, -1, 2)
_LABELS = slice(1, None, 2)
_QUERY = slice(-1, None)
_PAIR = "class", "label", "repeated"


@dataclass(frozen=True)
class Claim:
    """These activations, ``at`` these positions, carry only these facts of their own pair, and their position."""

    activations: tuple[str, ...]
    at: slice
    carry: tuple[str, ...]


def _heads(layers: range, part: str = "") -> tuple[str, ...]:
    return tuple(f"L{layer}H{head}{part}" for layer in layers for head in range(8))


def roles(
    previous_token: str, lookup_keys: tuple[str, ...] = _PAIR, values: tuple[str, ...] = ("label", "repeated")
) -> dict[str, list[Claim]]:
    others = tuple(head for head in _heads(range(1)) if head != previous_token)
    early = _heads(range(1, 3))
    lookups = range(3, 7)
    late = range(7, 12)
    return {
        "previous-token head": [Claim((previous_token,), _LABELS, ("class",))],
        "layer 0's other work": [
            Claim(others, _LABELS, ("label",)),
            *(Claim(heads, at, ("class",)) for heads in (others, (previous_token,)) for at in (_IMAGES, _QUERY)),
        ],
        "same-class heads": [
            Claim(early, _IMAGES, _PAIR),
            Claim(early, _LABELS, _PAIR),
            Claim(early, _QUERY, ("class", "label")),
        ],
        "later heads in the context": [Claim(_heads(range(3, 12)), at, _PAIR) for at in (_IMAGES, _LABELS)],
        "lookups' queries": [Claim(_heads(lookups, ".q"), _QUERY, ("class",))],
        "lookups' keys": [
            Claim(_heads(lookups, ".k"), _LABELS, lookup_keys),
            Claim(_heads(lookups, ".k"), _IMAGES, ()),
        ],
        "lookups' values": [Claim(_heads(lookups, ".v"), _LABELS, values), Claim(_heads(lookups, ".v"), _IMAGES, ())],
        "late heads": [
            Claim(_heads(late, part), at, carry)
            for part in (".k", ".v")
            for at, carry in ((_LABELS, ("label", "repeated")), (_IMAGES, ()))
        ],
    }


def hypotheses(previous_token: str) -> dict[str, list[Claim]]:
    """The late MLPs' claim names the intact model's choice, which a joint scrub would change. So it stands alone."""
    late_mlps = tuple(f"L{layer}MLP" for layer in range(7, 12))
    joint = {
        "all roles": roles(previous_token),
        "wrong: keys without memory": roles(previous_token, lookup_keys=("class", "repeated")),
        "wrong: keys without match": roles(previous_token, lookup_keys=("label", "repeated")),
        "wrong: values of the class": roles(previous_token, values=("class", "repeated")),
    }
    return {
        **roles(previous_token),
        "late MLPs": [Claim(late_mlps, _QUERY, ("choice",))],
        **{name: [claim for claims in each.values() for claim in claims] for name, each in joint.items()},
    }


def draw(model: HookedModel, kind: str, rng: Generator) -> tuple[Episodes, Int[Tensor, "n 2"]]:
    """A batch, and its answers. In ``flipped`` they are memory's, which the model mostly gives."""
    sampler = model.sampler
    layout = sampler.layout

    def pool(ids: range) -> Int[Tensor, " member"]:
        return sampler.some_of(ids, 1, _POOL, rng, "classes")[0]

    middle = pool(layout.classes_at(layout.middle_ranks()))
    shape = sampler.icl(_EPISODES, rng, range(_POOL), range(_POOL), 2, sampler.pairs)
    labels = middle[shape.labels]
    if kind == "icl":
        classes = pool(layout.heldout)[shape.classes]
    elif kind == "label_only":
        classes = torch.cat([pool(range(layout.trained // 2))[shape.classes[:, :-1]], labels[:, -1:]], dim=1)
    elif kind == "flipped":
        classes = labels
        labels = shape.relabelled(middle[shape.answers.flip(1)]).labels
    else:
        by_zipf = torch.multinomial(1 / layout.ranks()[: layout.trained], _POOL, generator=rng)
        classes = labels = by_zipf[torch.rand(_EPISODES, _POOL, generator=rng).argsort(dim=1)[:, sampler.bursty_class]]
    episodes = sampler.shuffled(_images(sampler, classes, rng), classes, labels, rng)
    return episodes, episodes.answers.flip(1) if kind == "flipped" else episodes.answers


def _images(sampler: Sampler, classes: Int[Tensor, "n slot"], rng: Generator) -> Int[Tensor, "n slot"]:
    """No episode shows its own query. So that no donor does either, some images of each class serve only as queries."""
    context = classes[:, :-1]
    decks = torch.rand(len(classes), _CONTEXT_IMAGES, generator=rng).argsort(dim=1)
    earlier = (context[:, :, None] == context[:, None]).tril(-1).sum(dim=2)
    query = _CONTEXT_IMAGES + torch.randint(_QUERY_IMAGES, (len(classes), 1), generator=rng)
    return sampler.starts[classes] + torch.cat([decks.gather(1, earlier), query], dim=1)


def facts_of(model: HookedModel, episodes: Episodes) -> dict[str, Int[Tensor, "n position"]]:
    """Of each token's pair. At the query, the label is the answer."""
    labels = episodes.labels
    repeated = (labels[:, :, None] == labels[:, None]).tril(-1).any(dim=2).long()
    choice = labels.gather(1, score_episodes(model, episodes).own_logits[:, :-1].argmax(dim=1, keepdim=True))
    of_pairs = {"class": episodes.classes, "label": labels, "repeated": repeated, "choice": choice.expand_as(labels)}
    return {name: interleave(values, values) for name, values in of_pairs.items()}


def keys_of(claims: list[Claim], facts: dict[str, Int[Tensor, "n position"]]) -> dict[tuple[str, ...], Tensor]:
    """A token that no other agrees with is left as it is."""
    shape = facts["class"].shape
    positions = torch.arange(shape[1]).expand(shape)
    keys: dict[tuple[str, ...], Tensor] = {}
    for claim in claims:
        carried = torch.stack([positions, *(facts[name] for name in claim.carry)], dim=-1).flatten(0, 1)
        _, group, sizes = carried.unique(dim=0, return_inverse=True, return_counts=True)
        placed = (group.view(shape) * shape[1] + positions).where(sizes[group].view(shape) > 1, -1)
        keys.setdefault(claim.activations, torch.full(shape, -1))[:, claim.at] = placed[:, claim.at]
    return keys


def losses(
    model: HookedModel, kind: str, tested: dict[str, list[Claim]], batches: int, seed: int
) -> dict[str, Float[Tensor, "batch run"]]:
    """The intact, the scrubbed and the control's."""
    rng = stream(seed, "roles", kind)
    found: dict[str, list[Tensor]] = {name: [] for name in tested}
    for _ in range(batches):
        episodes, answers = draw(model, kind, rng)
        facts = facts_of(model, episodes)
        for name, claims in tested.items():
            result = probes.scrub(
                model, episodes.tokens, answers, keys_of(claims, facts), metric="log_prob", generator=rng
            )
            found[name].append(-result.values)
    return {name: torch.stack(each) for name, each in found.items()}


def summarised(loss: Float[Tensor, "batch run"]) -> dict[str, Estimate]:
    """The intervals are over batches. That of the ratio is by the delta method."""
    intact, scrubbed, control = loss.T
    recovered = (control - scrubbed).mean() / (control - intact).mean()
    errors = (control - scrubbed - recovered * (control - intact)) / (control - intact).mean()
    return {
        "intact": mean_of(intact),
        "scrubbed": mean_of(scrubbed - intact),
        "control": mean_of(control - intact),
        "recovered": mean_of(recovered + errors),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="omniglot-paper-12l", help="a model of 12 layers of 8 heads")
    parser.add_argument("--previous-token", default="L0H3", help="its previous-token head, in layer 0")
    parser.add_argument("--name", default="roles-paper-12l", help="of the result's file")
    args = parser.parse_args()
    model = load(args.checkpoint)
    found = {}
    with progress("Scrubbing", len(KINDS)) as advance:
        for kind in KINDS:
            of_kind = losses(model, kind, hypotheses(args.previous_token), _BATCHES, SEED)
            found[kind] = {name: summarised(loss) for name, loss in of_kind.items()}
            advance(1)
    write_result(args.name, {"format": FORMAT, "episodes": _BATCHES * _EPISODES, "seed": SEED, "kinds": found})


if __name__ == "__main__":
    main()
