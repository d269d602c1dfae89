"""Which training episodes move each factor of a label's copy, by the gradients of that label's own weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.seeds import stream
from mechicl.studies.failure.factors import Pass, factors
from mechicl.studies.failure.names import Factor, Sum
from mechicl.studies.history.roles import Role
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.intervals import Estimate, mean_of
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.scoring import BATCH
from mechicl.task.episodes import Episodes
from probes import record

_ROLES = tuple(Role)
MOVED: tuple[str, ...] = (Sum.COPY, Factor.ALIGNMENT, Factor.OUTPUT_NORM, Factor.ATTENTION)
_RATE_TIMES_STEPS = 1e-3 * 1000


@dataclass(frozen=True)
class Gradients:
    """``moves[factor][role]`` is the change in the band's mean factor, to first order, from 1,000 steps at a rate of
    0.001. As under Adam, each table's gradient is divided by its root mean square over the band's rows.

    ``error`` is the probability that the model withholds from the answer where it can be copied and is of this band.
    """

    band: str
    moves: dict[str, dict[str, Estimate]]
    error: float | None


def roles(episodes: Episodes, labels: int) -> Int[Tensor, "n label"]:
    """Each label's place in `Role`, in each episode."""
    context = episodes.labels[:, :-1]
    answer = episodes.labels[:, -1:]
    found = context.new_full((len(context), labels), _ROLES.index(Role.ABSENT)).scatter(
        1, context, _ROLES.index(Role.DISTRACTOR)
    )
    return found.scatter(1, answer, (context != answer).all(dim=1, keepdim=True).long())


def gradients_by_role(reference: Reference, bands: list[Band], episodes: int, batches: int) -> list[Gradients]:
    """The factors are taken on ``episodes`` ICL episodes a band, and the loss on ``batches`` fresh training batches."""
    model = reference.model
    config = model.config
    rows = [slice(band.labels.start, band.labels.stop) for band in bands]
    slopes = [_slopes(reference, band, episodes)[..., own, :] for band, own in zip(bands, rows, strict=True)]
    rng = stream(reference.seed + 1, "pushes", device=model.cfg.device)
    drawn = model.sampler.mixture(batches * config.batch_size, rng, config.p_bursty, config.p_repeat, config.p_relabel)
    dots: list[list[Tensor]] = [[] for _ in bands]
    squares: list[list[Tensor]] = [[] for _ in bands]
    errors: list[list[Tensor]] = [[] for _ in bands]
    for batch in drawn.split(config.batch_size):
        role = roles(batch, model.cfg.d_vocab)
        at_positions, last, residuals = _backward(model, batch)
        for index, (own, slope) in enumerate(zip(rows, slopes, strict=True)):
            by_role = F.one_hot(role[:, own], len(_ROLES)).permute(2, 1, 0).to(last)
            shown = (batch.labels[:, :-1, None] == torch.arange(own.start, own.stop, device=role.device)).flatten(0, 1)
            labels, places = shown.T.nonzero().T
            inward = last.new_zeros(len(_ROLES), own.stop - own.start, last.shape[1])
            inward.index_put_(
                (role[:, own][places // config.pairs, labels], labels), at_positions[places], accumulate=True
            )
            gradients = torch.stack([inward, by_role * residuals[:, own].T @ last])
            dots[index].append(-slope.flatten(2) @ gradients.flatten(2).mT)
            squares[index].append(gradients.sum(dim=1).square().mean(dim=(1, 2)))
            errors[index].append(-len(batch) * residuals[:, own][role[:, own] == _ROLES.index(Role.COPIED)])
    found = []
    for band, dot, square, error in zip(bands, dots, squares, errors, strict=True):
        sizes = torch.stack(square).mean(dim=0).sqrt().clamp(min=1e-20)[:, None, None]
        moves = (torch.stack(dot) / sizes).sum(dim=1) * _RATE_TIMES_STEPS
        table: dict[str, dict[str, Estimate]] = {
            name: {role: mean_of(moves[:, row, column]) for column, role in enumerate(_ROLES)}
            for row, name in enumerate(MOVED)
        }
        found.append(Gradients(band.name, table, missed.mean().item() if len(missed := torch.cat(error)) else None))
    return found


@torch.enable_grad()
def _slopes(reference: Reference, band: Band, n: int) -> Float[Tensor, "2 factor label d_model"]:
    """The gradient of each factor's mean, for each label's embedding and for its output weights."""
    model = reference.model
    total = model.W_E.new_zeros(2, len(MOVED), *model.W_E.shape)
    for part in band.episodes(reference.model, n, reference.seed + 1).split(BATCH):
        found = factors(reference, Pass.of(reference, part.tokens))
        for index, name in enumerate(MOVED):
            inward, outward = torch.autograd.grad(
                found[name].sum() / n, (model.W_E, model.W_U), retain_graph=True, materialize_grads=True
            )
            total[:, index] += torch.stack([inward, outward.T])
    return total


@torch.enable_grad()
def _backward(
    model: HookedModel, batch: Episodes
) -> tuple[Float[Tensor, "shown d_model"], Float[Tensor, "n d_model"], Float[Tensor, "n label"]]:
    """The loss's gradient at each label of the contexts, the output layer's input, and the gradient at the logits."""
    logits, cache = record(model, batch.tokens, ["hook_embed", "ln_final.hook_normalized"])
    embedded, at_logits = torch.autograd.grad(
        F.cross_entropy(logits, batch.labels[:, -1]), (cache["hook_embed"], logits)
    )
    last = cache["ln_final.hook_normalized"][:, -1] * model.ln_final.w + model.ln_final.b
    return embedded[:, 1::2].flatten(0, 1), last.detach(), at_logits
