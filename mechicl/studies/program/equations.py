"""The program's equations. i is a pair of the context, l a label of the context, and "i of l" one of l's pairs.

Each label has a key and seven numbers. Each image's embedding goes through one linear map, which gives its form, look
and leak (short vectors), and its clarity, abstention and recall (numbers). norm(x) is 2x / sqrt(1 + mean x²).

    distance[i] = |form[query] − form[i]|
    likeness[i] = recency[i] + clarity[i] − distance[i]

Neighbours: the query's look moves towards the images near it, and away from the context's mean.

    look        = norm(look[query] + grouping × Σ softmax(−distance)[i] × look[i] − background × mean look[i])

The lookup, which may also attend to no label:

    match[l]    = log Σ exp(likeness[i of l]) − contrast × log Σ exp(likeness[i])
                  − spread × |form[query] − mean form[i of l]|
    memory[l]   = look · key[l]
    score[l]    = match_weight[l] × match[l] + memory_weight[l] × memory[l] + salience[l]
    attention[l], abstains = softmax(score[l], abstention[query])

The copy. ``write``, ``read`` and ``rivals`` are linear maps, the last to 32 stand-ins for the labels outside.

    blend       = norm(Σ attention[l] × write(key[l]) + leak[query])
    logit[l]    = copy_strength[l] × attention[l] + prior[l] + blend · read(key[l]) + direct · (score[l], match[l])
    split       = 2 × ((Σ attention[l])² − Σ attention[l]²)
    outside     = log Σ exp(rivals(blend)) + Σ rivalry[l] × attention[l] + mean crowding[l] + recall[query]
                  + undecided · (abstains, split)

The answer is the label with the highest logit, or one from outside if that is higher still.
"""

from dataclasses import dataclass, fields

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from mechicl.model.architecture import centred
from mechicl.studies.shared.names import Name

KEY = 24
USUAL_STRENGTH = 8.0
_FORM = 16
_BLEND = 16
_RIVALS = 32
_ABSENT = -1e4


class Term(Name):
    """What a program can be fitted without. Labels then all have one copy strength and rivalry, or one prior,
    salience and crowding."""

    MATCH = "match"
    MEMORY = "memory"
    NEIGHBOURS = "neighbours"
    ABSTENTION = "abstention"
    BLEND = "blend"
    COPY_STRENGTH = "copy strength"
    PRIOR = "prior"


@dataclass(frozen=True)
class LabelTerms:
    key: Float[Tensor, "*label key"]
    match_weight: Float[Tensor, "*label"]
    memory_weight: Float[Tensor, "*label"]
    salience: Float[Tensor, "*label"]
    copy_strength: Float[Tensor, "*label"]
    prior: Float[Tensor, "*label"]
    rivalry: Float[Tensor, "*label"]
    crowding: Float[Tensor, "*label"]

    @classmethod
    def of(cls, rows: Float[Tensor, "*label column"]) -> "LabelTerms":
        """From a table with the key's columns, and then a column for each number."""
        return cls(rows[..., :KEY], *rows[..., KEY:].unbind(dim=-1))


NUMBERS = [field.name for field in fields(LabelTerms)][1:]


@dataclass(frozen=True)
class Steps:
    """``logits`` has one more column than the others, which is the outside's."""

    match: Float[Tensor, "n query label"]
    memory: Float[Tensor, "n query label"]
    attention: Float[Tensor, "n query label"]
    logits: Float[Tensor, "n query answer"]


def image_features(embeddings: Float[Tensor, "*n d_model"]) -> Float[Tensor, "*n feature"]:
    """An embedding's direction, as a LayerNorm leaves it, and the logarithm of its size."""
    size = (embeddings.var(dim=-1, keepdim=True, correction=0) + 1e-12).sqrt()
    return torch.cat([centred(embeddings) / size, size.log()], dim=-1)


def _norm(x: Float[Tensor, "*n d"]) -> Float[Tensor, "*n d"]:
    return 2 * x / (1 + x.square().mean(dim=-1, keepdim=True)).sqrt()


class Equations(nn.Module):
    """The weights that all labels share. The initial values are where a fit starts."""

    def __init__(self, features: int, pairs: int) -> None:
        super().__init__()
        self.without: Term | None = None
        self.image_map = nn.Linear(features, _FORM + KEY + _BLEND + 3)
        self.write = nn.Linear(KEY, _BLEND, bias=False)
        self.read = nn.Linear(KEY, _BLEND, bias=False)
        self.rivals = nn.Linear(_BLEND, _RIVALS)
        self.recency = nn.Parameter(torch.full((pairs,), 3.0))
        self.grouping = nn.Parameter(torch.tensor(0.5))
        self.background = nn.Parameter(torch.tensor(0.5))
        self.spread = nn.Parameter(torch.tensor(0.0))
        self.contrast = nn.Parameter(torch.tensor(0.3))
        self.direct = nn.Parameter(torch.zeros(2))
        self.undecided = nn.Parameter(torch.zeros(2))

    def forward(
        self,
        images: Float[Tensor, "n pair feature"],
        queries: Float[Tensor, "n query feature"],
        shows: Bool[Tensor, "n pair label"],
        labels: LabelTerms,
    ) -> Steps:
        """``shows`` says which pairs have which of the ``labels``. One that no pair has takes no part."""
        kept = {term: float(term != self.without) for term in Term}
        sizes = [_FORM, KEY, _BLEND, 1, 1, 1]
        forms, looks, _, clarity, _, _ = self.image_map(images).split(sizes, dim=-1)
        form, look, leak, _, abstention, recall = self.image_map(queries).split(sizes, dim=-1)
        own_pairs = shows.to(form)
        present = shows.any(dim=1)[:, None]
        distance = _distance(form, forms)

        neighbours = self.grouping * (-distance).softmax(dim=-1) @ looks - self.background * looks.mean(
            dim=1, keepdim=True
        )
        look = _norm(look + kept[Term.NEIGHBOURS] * neighbours)

        likeness = self.recency + clarity.mT - distance
        best = likeness.amax(dim=-1, keepdim=True).detach()
        match = ((likeness - best).exp() @ own_pairs + 1e-12).log() + best
        mean_forms = own_pairs.mT @ forms / own_pairs.sum(dim=1).clamp(min=1)[..., None]
        match = (
            match - self.contrast * likeness.logsumexp(dim=-1, keepdim=True) - self.spread * _distance(form, mean_forms)
        )
        match = kept[Term.MATCH] * match
        memory = kept[Term.MEMORY] * look @ labels.key.mT
        weighted_match = labels.match_weight[:, None] * match
        weighted_memory = labels.memory_weight[:, None] * memory
        score = weighted_match + weighted_memory + kept[Term.PRIOR] * labels.salience[:, None]
        options = [score.where(present, _ABSENT), abstention + (1 - kept[Term.ABSTENTION]) * _ABSENT]
        attention, abstains = torch.cat(options, dim=-1).softmax(dim=-1).split([score.shape[-1], 1], dim=-1)

        blend = kept[Term.BLEND] * _norm(attention @ self.write(labels.key) + leak)
        strength = USUAL_STRENGTH + kept[Term.COPY_STRENGTH] * (labels.copy_strength - USUAL_STRENGTH)
        logits = strength[:, None] * attention + kept[Term.PRIOR] * labels.prior[:, None]
        logits = logits + blend @ self.read(labels.key).mT + self.direct[0] * score + self.direct[1] * match

        split = (attention.sum(dim=-1, keepdim=True).square() - attention.square().sum(dim=-1, keepdim=True)) * 2
        crowding = (labels.crowding[:, None] * present).sum(dim=-1, keepdim=True) / present.sum(dim=-1, keepdim=True)
        outside = self.rivals(blend).logsumexp(dim=-1, keepdim=True) + recall
        outside = (
            outside + kept[Term.COPY_STRENGTH] * attention @ labels.rivalry[..., None] + kept[Term.PRIOR] * crowding
        )
        outside = outside + self.undecided[0] * abstains + self.undecided[1] * split
        return Steps(
            weighted_match, weighted_memory, attention, torch.cat([logits.where(present, _ABSENT), outside], dim=-1)
        )


def _distance(a: Float[Tensor, "n a d"], b: Float[Tensor, "n b d"]) -> Float[Tensor, "n a b"]:
    squares = a.square().sum(dim=-1, keepdim=True) + b.square().sum(dim=-1)[:, None] - 2 * a @ b.mT
    return squares.clamp(min=1e-6).sqrt()
