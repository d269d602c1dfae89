"""Fitting the program to a model's answers.

Most labels occur in no example, so their terms cannot be fitted one by one. Each label's row is a linear function of
its own weights and its rank. The commonest, which occur often, also get a correction of their own.
"""

from copy import copy, deepcopy

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Generator, Tensor, nn

from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.seeds import seeded_globally, stream
from mechicl.studies.program.equations import KEY, NUMBERS, USUAL_STRENGTH, Equations, LabelTerms, Term, image_features
from mechicl.studies.program.examples import Examples, gather_examples
from mechicl.studies.program.program import Program
from mechicl.studies.shared.checks import checked_count, checked_seed, require_studiable
from mechicl.studies.shared.unembedding import folded_unembedding
from probes import exact

CONTEXTS = 48_000
LEAST_CONTEXTS = 64
_MOST_CONTEXTS = 500_000
_MOST_CONTEXTS_A_LABEL = 100
_CONTEXTS_A_STEP = 20
_LEAST_STEPS = 20
_BATCH = 256
_RATE = 0.01
_DECAY = 0.5
_MODEL_TEMPERATURE = 3
_PROGRAM_TEMPERATURE = 2
_CORRECTED = 100
_CORRECTION_SCALE = 3
_SHRINKAGE = 0.05
_START = {"match_weight": 1.0, "memory_weight": 1.0, "copy_strength": USUAL_STRENGTH}
_SCALE = {"copy_strength": 3.0, "prior": 3.0, "rivalry": 3.0, "crowding": 2.0}
"""Each of a label's numbers is its start, or 0, plus its scale, or 1, times what is fitted."""


@exact
def fit_program(model: HookedModel, contexts: int = CONTEXTS, seed: int = 0) -> Program:
    """Writes how a model answers as a page of equations, and fits their terms to it.

    The program has no part of the Transformer in it: each label has a short key and seven numbers, and each image's
    embedding goes through one linear map. It is fitted to ICL episodes of rare training classes, under labels spread
    evenly in log rank. It takes under two minutes at 12 layers. `check_program` tests it on held-out classes.

    Args:
        model: A model from `load` or `train_model`.
        contexts: How many contexts to fit it on, each with six queries. Fewer are quicker, and agree less. No more
            than 100 for each of the model's labels are used.
        seed: The seed of those, and of the fit.

    Returns:
        A `Program`, whose ``predict`` gives a label of the context, or -1 for an answer from outside.

    Examples:
        >>> program.predict(episodes.tokens).shape
        torch.Size([16])
    """
    return Fit.of(model, contexts, seed).program()


def _whitening(x: Float[Tensor, "n d"]) -> tuple[Float[Tensor, " d"], Float[Tensor, "d d"]]:
    """The mean, and the matrix that then makes the variance nearly 1 in all but the faintest directions."""
    variances, axes = torch.linalg.eigh(x.T.cov().cpu().double())
    return x.mean(dim=0), (axes / (variances + _SHRINKAGE * variances.mean() + 1e-12).sqrt()).to(x)


def _whitened(x: Float[Tensor, "n d"]) -> Float[Tensor, "n d"]:
    mean, matrix = _whitening(x)
    return (x - mean) @ matrix


def _label_features(model: HookedModel, seen: Int[Tensor, " n"]) -> Float[Tensor, "label feature"]:
    layout = model.sampler.layout
    embeddings = model.W_E.float()
    weights, biases = (each.float() for each in folded_unembedding(model))
    log_rank = layout.ranks().to(biases).log()
    sizes = [log_rank, log_rank**2, log_rank**3, embeddings.norm(dim=1), weights.norm(dim=1), biases]
    numbers = torch.stack(sizes, dim=1)
    numbers = (numbers - numbers[seen].mean(dim=0)) / numbers[seen].std(dim=0).clamp(min=1e-6)
    untrained = torch.arange(len(biases), device=biases.device)[:, None] >= layout.trained_labels
    return torch.cat([numbers, 3 * untrained, _whitened(embeddings) / 2, _whitened(weights) / 4], dim=1)


class _LabelRows(nn.Module):
    """Makes rows of the program's table."""

    def __init__(self, model: HookedModel, seen: Int[Tensor, " n"]) -> None:
        super().__init__()
        self.features = _label_features(model, seen)
        self.correction_of = (model.sampler.layout.ranks().to(seen.device) - 1).clamp(max=_CORRECTED)
        self.start = self.features.new_tensor([0.0] * KEY + [_START.get(name, 0.0) for name in NUMBERS])
        self.scale = self.features.new_tensor([1.0] * KEY + [_SCALE.get(name, 1.0) for name in NUMBERS])
        self.from_features = nn.Linear(self.features.shape[1], len(self.start))
        self.from_features.weight /= 5
        self.corrections = nn.Parameter(torch.zeros(_CORRECTED + 1, len(self.start)))

    def forward(self, labels: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape column"]:
        corrections = F.embedding(self.correction_of[labels], self.corrections)
        return self.start + self.scale * (self.from_features(self.features[labels]) + _CORRECTION_SCALE * corrections)


class Fit:
    """A program while it is being fitted, with its examples. Images are whitened, which makes the fit far quicker."""

    def __init__(self, model: HookedModel, examples: Examples, rng: Generator) -> None:
        self.model = model
        self.examples = examples
        self.rng = rng
        self.tokens = torch.cat([examples.images, examples.queries], dim=1).unique()
        images = image_features(model.token_vectors(self.tokens).float())
        self.mean, self.whitening = _whitening(images)
        self.images = (images - self.mean) @ self.whitening
        with seeded_globally(rng.initial_seed(), torch.device("cpu")):
            self.equations = Equations(images.shape[1], model.config.pairs).to(images)
            self.rows = _LabelRows(model, examples.labels.flatten()).to(images)
        self.equations.image_map.weight /= 2

    @classmethod
    def of(cls, model: HookedModel, contexts: int, seed: int) -> "Fit":
        require_studiable(model, "its answers need no program")
        contexts = checked_count("contexts", contexts, LEAST_CONTEXTS, _MOST_CONTEXTS)
        contexts = min(contexts, _MOST_CONTEXTS_A_LABEL * model.cfg.d_vocab)
        rng = stream(checked_seed(seed), "program", device=model.cfg.device)
        fit = cls(model, gather_examples(model, contexts, rng), rng)
        fit.improve("Fitting the program")
        return fit

    def without(self, term: Term | None, effort: float) -> Program:
        """A copy that lacks the term, after that share of a whole fit's steps."""
        lesser = copy(self)
        lesser.equations = deepcopy(self.equations)
        lesser.rows = deepcopy(self.rows)
        lesser.equations.without = term
        lesser.improve(f"Fitting it without {term or 'nothing'}", effort)
        return lesser.program()

    @torch.enable_grad()
    def improve(self, activity: str, effort: float = 1.0) -> None:
        steps = max(_LEAST_STEPS, round(effort * len(self.examples) / _CONTEXTS_A_STEP))
        weights = [*self.equations.parameters(), *self.rows.parameters()]
        groups = [
            {"params": [weight for weight in weights if weight.ndim == 2], "weight_decay": _DECAY},
            {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, _RATE, foreach=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=steps, pct_start=0.1)
        with progress(activity, steps) as advance:
            for _ in range(steps):
                rows = torch.randint(len(self.examples), (_BATCH,), generator=self.rng, device=self.rng.device)
                optimizer.zero_grad()
                self._loss(self.examples[rows]).backward()
                nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                optimizer.step()
                schedule.step()
                advance(1)

    def _loss(self, batch: Examples) -> Float[Tensor, ""]:
        """The cross-entropy to the model's softened choice among the two labels and the outside."""
        images, queries = (self.images[torch.searchsorted(self.tokens, each)] for each in (batch.images, batch.queries))
        steps = self.equations(
            images, queries, F.one_hot(batch.sides, 2).bool(), LabelTerms.of(self.rows(batch.labels))
        )
        choices = (batch.logits / _MODEL_TEMPERATURE).softmax(dim=-1)
        return F.cross_entropy(steps.logits.flatten(0, 1) / _PROGRAM_TEMPERATURE, choices.flatten(0, 1))

    @torch.no_grad()
    def program(self) -> Program:
        """With the whitening folded into the map of the images."""
        equations = deepcopy(self.equations).requires_grad_(False)
        equations.image_map.weight.copy_(equations.image_map.weight @ self.whitening.T)
        equations.image_map.bias.sub_(equations.image_map.weight @ self.mean)
        every = torch.arange(self.model.cfg.d_vocab, device=self.mean.device)
        return Program(self.model, equations, self.rows(every))
