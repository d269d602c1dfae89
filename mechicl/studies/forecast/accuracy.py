"""Each label's full-output ICL accuracy, forecast from its embedding, its output weights and its bias.

``copy_vectors.py`` gives the query's last stream in each reference episode, had the label been the right one. With the
final LayerNorm folded into the output weights and biases:

    x        = normalised stream, for one label in one episode
    logit(j) = x · weights[j] + biases[j]
    margin   = logit(label) − the largest logit(j) of any other j
    forecast = the mean over episodes of sigmoid(margin / temperature)
"""

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.studies.forecast.copy_vectors import MeanField, mean_field
from mechicl.studies.forecast.fidelity import require_mean_field
from mechicl.studies.shared.checks import require_no_edits
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.unembedding import folded_unembedding
from probes import exact

_COMMON = 400
_EPISODES_FOR_COMMON = 128
_WORK = 2.5e6 * 64 * 256
_LEAST_EPISODES = 12
"""The other labels share a fixed amount of arithmetic, counted in labels × episodes × layers × an MLP's weights."""
_PILOT_LABELS = 48
_LABELS_AT_ONCE = 256
_RIVALS_PER_LABEL = 96
_RIVALS_PER_EPISODE = 32
_TEMPERATURE = 0.5
"""In logits. An episode stands for its neighbours too, so a narrow win counts as a little less than a whole one."""


@exact
def forecast_selection(model: HookedModel, seed: int = 0) -> Float[Tensor, " label"]:
    """Each label's expected full-output ICL accuracy, from the weights, beside another label of middle rank.

    A label's embedding is carried through the weights to its copy vector, which is what the heads would write for it.
    The forecast is the share of a few hundred shared episodes in which that would lift the label above all others.
    Nothing is fitted, and edits to the weights take effect. A hook that changes the logits is refused, and so is
    a model in which the approximation does not hold, as in ``omniglot-paper-12l``.

    Args:
        model: A model from `load` or `train_model`.
        seed: The seed of the shared episodes.

    Returns:
        The accuracies by label id, ``[label]``.

    Examples:
        >>> forecast = mechicl.forecast_selection(model)
        >>> bool(forecast[11_800] > 0.5 > forecast[12_799])  # a label of middle rank, and the commonest
        True
    """
    return forecast(Reference(model, seed))


def forecast(reference: Reference, labels: Int[Tensor, " label"] | None = None) -> Float[Tensor, " label"]:
    """For some labels, or for all. A label's forecast does not depend on which others are asked for."""
    require_no_edits(reference.model, reference.episodes.tokens[:32])
    require_mean_field(reference)
    model = reference.model
    cfg = model.cfg
    field = mean_field(reference)
    trained = reference.layout.trained_labels
    everyone = torch.arange(cfg.d_vocab, device=cfg.device)
    labels = everyone if labels is None else labels
    outputs = folded_unembedding(model)
    pilot = everyone[: trained : max(1, trained // _PILOT_LABELS)]
    hardest_first = margins(field, outputs, pilot, field.rows).mean(dim=0).argsort()
    affordable = _WORK / (cfg.d_vocab * cfg.n_layers * cfg.d_model * max(cfg.d_mlp, 2 * cfg.d_model))
    usual = min(max(int(affordable), _LEAST_EPISODES), _EPISODES_FOR_COMMON // 2)
    common = (labels >= trained - _COMMON) & (labels < trained)
    found = model.W_E.new_zeros(len(labels))
    for chosen, count in ((common, _EPISODES_FOR_COMMON), (~common, usual)):
        rows, weights = _strata(hardest_first, count)
        for part in chosen.nonzero().flatten().split(_LABELS_AT_ONCE) if chosen.any() else ():
            found[part] = (margins(field, outputs, labels[part], rows) / _TEMPERATURE).sigmoid() @ weights.to(found)
    return found.clamp(0, 1)


def _strata(hardest_first: Int[Tensor, " all"], count: int) -> tuple[Int[Tensor, " n"], Float[Tensor, " n"]]:
    """A few episodes and the shares that they stand for. Good labels differ only on hard ones, so those are closer."""
    edges = torch.linspace(0, 1, count + 1) ** 1.5
    return hardest_first[((edges[1:] + edges[:-1]) / 2 * len(hardest_first)).long()], edges.diff()


def margins(
    field: MeanField, outputs: tuple[Tensor, Tensor], labels: Int[Tensor, " label"], rows: Int[Tensor, " n"]
) -> Float[Tensor, "label n"]:
    """Each label's margin over its best rival. Only the likeliest rivals of the label, and of the episode, are
    tried."""
    weights, biases = outputs
    x = field.streams(field.model.W_E[labels], rows)
    x = F.layer_norm(x, x.shape[-1:], eps=field.model.ln_final.eps)
    of_label = torch.addmm(biases, x.mean(dim=1), weights.T).topk(min(_RIVALS_PER_LABEL, len(biases)), sorted=False)[1]
    of_episode = torch.addmm(biases, field.background[rows], weights.T).topk(min(_RIVALS_PER_EPISODE, len(biases)))[1]
    first = torch.baddbmm(biases[of_label][:, None], x, weights[of_label].mT)
    second = einsum(x, weights[of_episode], "label n d, n rival d -> label n rival") + biases[of_episode]
    itself = labels[:, None, None]
    best = torch.maximum(
        first.masked_fill_(of_label[:, None] == itself, -torch.inf).amax(dim=2),
        second.masked_fill_(of_episode == itself, -torch.inf).amax(dim=2),
    )
    return einsum(x, weights[labels], "label n d, label d -> label n") + biases[labels, None] - best
