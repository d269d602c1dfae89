"""Rival explanations of the failure, each as a change to one weight or activation, from which the model runs on.

Most restore something to what it is for the reference labels, of middle rank. So they do next to nothing where that
thing is sound. Activations are patched from a source run: the same episode, under reference labels.
No intervention is told which label is right, or whether the episode tests ICL or IWL.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.architecture import centred
from mechicl.model.hooked import HookedModel
from mechicl.studies.failure.names import Cause, Factor
from mechicl.studies.failure.wrong_answers import class_means
from mechicl.studies.forecast.fidelity import copy_vectors
from mechicl.studies.repair.discriminant import discriminant, sparing
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.cached_pass import CachedPass
from mechicl.studies.shared.positions import first_showings
from mechicl.studies.shared.reference import EPISODES, Reference, once
from mechicl.studies.shared.scoring import Edit, Logits, in_batches
from mechicl.studies.shared.unembedding import Output, folded_unembedding, only_for, with_folded_unembedding
from mechicl.task.episodes import interleave
from probes import last_logits, record

_SCALE = "ln_final.hook_scale"
_NORMED = "ln_final.hook_normalized"
_GAIN = 1.5
_SPARED = 30


@once
def _mean_logits(reference: Reference) -> Float[Tensor, " label"]:
    """Each label's mean logit over ICL episodes: its output bias, and whatever else acts as one."""
    model = reference.model
    tokens = Band(None, range(reference.layout.trained_labels)).episodes(model, EPISODES, reference.seed).tokens
    return in_batches(model.query_logits, tokens).mean(dim=0)


class BandWeights:
    """The edited weights that the trials of one band share."""

    def __init__(self, reference: Reference, band: Band) -> None:
        self.reference = reference
        self.model = reference.model
        self.labels = band.labels
        self._middle = slice(reference.band.labels.start, reference.band.labels.stop)

    def _to_the_reference(self, lengths: Float[Tensor, " label"]) -> Float[Tensor, " label"]:
        return lengths[self._middle].mean() / lengths.clamp(min=1e-12)

    @cached_property
    def biases(self) -> Output:
        prior = _mean_logits(self.reference)
        return only_for(self.model, self.labels, (self.model.W_U, self.model.b_U + prior[self._middle].mean() - prior))

    @cached_property
    def lengths(self) -> Output:
        W_U = self.model.W_U
        return only_for(self.model, self.labels, (W_U * self._to_the_reference(W_U.norm(dim=0)), self.model.b_U))

    @cached_property
    def embedding_factors(self) -> Float[Tensor, " label"]:
        return self._to_the_reference(self.model.W_E.norm(dim=1))

    @cached_property
    def aligned(self) -> Output:
        """Each label's output weights keep their length, and turn in the plane of its copy vector."""
        weights, biases = folded_unembedding(self.model)
        copies = F.normalize(copy_vectors(self.reference), dim=1)
        cosines = F.cosine_similarity(weights, copies)[:, None]
        across = F.normalize(F.normalize(weights, dim=1) - cosines * copies, dim=1)
        cosines = cosines.maximum(cosines[self._middle].mean()).clamp(max=1)
        turned = weights.norm(dim=1, keepdim=True) * (cosines * copies + (1 - cosines**2).sqrt() * across)
        return only_for(self.model, self.labels, with_folded_unembedding(self.model, turned, biases))

    @cached_property
    def decoded(self) -> Output:
        return only_for(self.model, self.labels, discriminant(self.reference))

    @cached_property
    def rivals_decoded(self) -> Output:
        W_U, b_U = sparing(self.reference, _SPARED)
        own = slice(self.labels.start, self.labels.stop)
        W_U[:, own] = self.model.W_U[:, own]
        b_U[own] = self.model.b_U[own]
        return W_U, b_U


class Trial:
    """One batch of episodes of any kind. ``offsets`` choose each episode's stand-ins among the middle ranks."""

    def __init__(self, edited: BandWeights, tokens: Int[Tensor, "n position"], offsets: Int[Tensor, "n 1"]) -> None:
        self.edited = edited
        self.reference = edited.reference
        self.model = edited.model
        self.tokens = tokens
        self.layers = range(self.model.cfg.n_layers)
        self.context = tokens[:, 1::2]
        pool = self.reference.band.labels
        self.mlps = [] if self.model.cfg.attn_only else [f"blocks.{layer}.hook_mlp_out" for layer in self.layers]
        self.names = [_SCALE, _NORMED, *self.mlps, *(f"blocks.{layer}.attn.hook_pattern" for layer in self.layers)]
        self.base = CachedPass(self.model, tokens, self.names)
        self.logits = self.base.logits
        self.cache = self.base.cache
        self.ours = (self.context >= edited.labels.start) & (self.context < edited.labels.stop)
        first = first_showings(self.context)
        self.stand_ins = torch.where(self.ours, pool.start + (offsets + first) % len(pool), self.context)

    @cached_property
    def source(self) -> dict[str, Tensor]:
        return record(self.model, interleave(self.tokens[:, ::2], self.stand_ins), self.names)[1]

    def read_with(self, output: Output) -> Logits:
        return self._read(self.cache, output)

    def lengthen_embeddings(self) -> Logits:
        factors = torch.ones_like(self.tokens, dtype=self.logits.dtype)
        factors[:, 1::2] = torch.where(self.ours, self.edited.embedding_factors[self.context], 1)
        return last_logits(self.model, self.tokens, [("hook_embed", lambda x: x * factors[..., None])])

    def patch_attention(self) -> Logits:
        return self._run(self._attend_as(self.source, self.reference.induction_masks))

    def patch_label_mlps(self) -> Logits:
        places = torch.zeros_like(self.tokens, dtype=torch.bool)
        source = self.source
        places[:, 1::2] = self.ours

        def patch(name: str, output: Tensor) -> Tensor:
            return torch.where(places[..., None], source[name], output)

        return last_logits(self.model, self.tokens, [(name, partial(patch, name)) for name in self.mlps])

    def amplify_heads(self) -> Logits:
        return self._run(self.reference.scaling_induction(_GAIN))

    def mean_ablate_query(self) -> Logits:
        """With attention held, the query image can reach the logits only by being recognised."""
        image = class_means(self.reference).mean(dim=0)

        def show(vectors: Tensor) -> Tensor:
            return torch.cat([vectors[:, :-1], image.expand_as(vectors[:, -1:])], dim=1)

        everyone = dict.fromkeys(self.layers, self.logits.new_ones(self.model.cfg.n_heads, dtype=torch.bool))
        return self._run([("hook_embed", show), *self._attend_as(self.cache, everyone)])

    def undo_suppression(self) -> Logits:
        return self._read(self._unsuppressed, (self.model.W_U, self.model.b_U))

    def align_and_undo_suppression(self) -> Logits:
        return self._read(self._unsuppressed, self.edited.aligned)

    @cached_property
    def _unsuppressed(self) -> dict[str, Tensor]:
        """Each MLP adds the least with which it gives the context's labels what it gives their stand-ins."""
        weights = folded_unembedding(self.model)[0]
        ours = weights[self.context]
        theirs = weights[self.stand_ins] * self.cache[_SCALE][:, -1:] / self.source[_SCALE][:, -1:]
        inverse = torch.linalg.pinv(ours, rtol=1e-4)

        def top_up(name: str, output: Tensor) -> Tensor:
            lacking = theirs @ self.source[name][:, -1:].mT - ours @ centred(output[:, -1:]).mT
            return torch.cat([output[:, :-1], output[:, -1:] + (inverse @ lacking).mT], dim=1)

        with self.base.query_again() as tokens:
            return record(self.model, tokens, [_NORMED], [(name, partial(top_up, name)) for name in self.mlps])[1]

    def _read(self, cache: dict[str, Tensor], output: Output) -> Logits:
        return torch.addmm(output[1], cache[_NORMED][:, -1] * self.model.ln_final.w + self.model.ln_final.b, output[0])

    def _run(self, edits: list[Edit]) -> Logits:
        with self.base.query_again() as tokens:
            return last_logits(self.model, tokens, edits)

    def _attend_as(self, cache: dict[str, Tensor], heads: dict[int, Tensor]) -> list[Edit]:
        def replace(name: str, chosen: Tensor, pattern: Tensor) -> Tensor:
            pattern = pattern.clone()
            pattern[:, chosen, -1] = cache[name][:, chosen, -1]
            return pattern

        names = {f"blocks.{layer}.attn.hook_pattern": chosen for layer, chosen in heads.items()}
        return [(name, partial(replace, name, chosen)) for name, chosen in names.items()]


@dataclass(frozen=True)
class Hypothesis:
    """``factors`` are the parts of the shortfall that it blames. One without any does not lean on the reference, and
    can see a fault that all ranks share."""

    name: Cause
    claim: str
    intervention: str
    run: Callable[[Trial], Logits]
    factors: tuple[Factor, ...] = ()
    needs_mlps: bool = False


HYPOTHESES = (
    Hypothesis(
        Cause.LOW_BIASES,
        "the labels' logits are low whatever the input",
        "shift each label's output bias until its mean logit is that of the middle ranks",
        lambda trial: trial.read_with(trial.edited.biases),
        (Factor.BIAS,),
    ),
    Hypothesis(
        Cause.SMALL_OUTPUT_NORMS,
        "the labels' output weights have small norms",
        "give them the middle ranks' norm",
        lambda trial: trial.read_with(trial.edited.lengths),
        (Factor.OUTPUT_NORM,),
    ),
    Hypothesis(
        Cause.SMALL_EMBEDDINGS,
        "the labels' embeddings have small norms",
        "give them the middle ranks' norm",
        Trial.lengthen_embeddings,
        (Factor.EMBEDDING_NORM,),
    ),
    Hypothesis(
        Cause.OVERWRITTEN_LABEL,
        "MLPs write over a label where it stands in the context",
        "make them write there what they write for a middle-rank label",
        Trial.patch_label_mlps,
        (Factor.EARLIER_MLPS, Factor.LABEL_SCALE),
        needs_mlps=True,
    ),
    Hypothesis(
        Cause.FAILED_MATCH,
        "the induction heads look at the wrong place",
        "make them attend as under middle-rank labels",
        Trial.patch_attention,
        (Factor.ATTENTION,),
    ),
    Hypothesis(
        Cause.MISALIGNMENT,
        "the labels' output weights point away from the copy vectors that the heads write",
        "turn them towards their copy vectors, as far as the middle ranks' are",
        lambda trial: trial.read_with(trial.edited.aligned),
        (Factor.ALIGNMENT,),
    ),
    Hypothesis(
        Cause.SUPPRESSION,
        "the query's MLPs lower the logits of the context's labels",
        "make them give those labels what they give middle-rank ones",
        Trial.undo_suppression,
        (Factor.QUERY_MLPS,),
        needs_mlps=True,
    ),
    Hypothesis(
        Cause.COMPETITION,
        "the model takes the query for a trained class",
        "show the mean image as the query, with attention held",
        Trial.mean_ablate_query,
    ),
    Hypothesis(
        Cause.WEAK_HEADS,
        "the induction heads write too little for any label",
        f"multiply their output by {_GAIN}",
        Trial.amplify_heads,
    ),
    Hypothesis(
        Cause.STRONGER_RIVALS,
        "other labels' output weights respond to more than their own copy vectors",
        f"replace them by linear discriminants of those vectors, sparing the {_SPARED} commonest classes",
        lambda trial: trial.read_with(trial.edited.rivals_decoded),
    ),
    Hypothesis(
        Cause.MISREAD_COPY,
        "the copy vector arrives, and the labels' output weights read it badly",
        "replace those weights and their biases by linear discriminants of the copy vectors",
        lambda trial: trial.read_with(trial.edited.decoded),
    ),
    Hypothesis(
        Cause.MISALIGNMENT_AND_SUPPRESSION,
        "both hold",
        "make both of those changes",
        Trial.align_and_undo_suppression,
        needs_mlps=True,
    ),
)


def hypotheses_for(model: HookedModel) -> list[Hypothesis]:
    return [test for test in HYPOTHESES if not (test.needs_mlps and model.cfg.attn_only)]
