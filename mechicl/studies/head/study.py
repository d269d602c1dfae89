"""A head's QK and OV circuits (Elhage et al., 2021), on the mean streams that it really sees.

The textbook products start from the embeddings. A later head reads what earlier layers have made of those.
"""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

import probes
from mechicl.errors import MechiclError
from mechicl.model.architecture import fold_norm
from mechicl.model.hooked import HookedModel
from mechicl.model.sampling import sample_episodes
from mechicl.seeds import stream
from mechicl.studies.head.result import HeadExplanation
from mechicl.studies.shared.checks import checked_count, checked_seed, require_studiable
from mechicl.studies.shared.heads import EFFECT_EPISODES, head_strengths, of_head
from mechicl.studies.shared.intervals import Estimate, mean_of
from mechicl.studies.shared.pictures import Pictures
from mechicl.studies.shared.scoring import BATCH
from mechicl.studies.shared.unembedding import folded_unembedding
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.layout import LabelRanks
from mechicl.task.patterns import PATTERNS, pattern_score

_SHOWN = 8


@dataclass(frozen=True)
class _Activations:
    """One head's, with the query from the last position alone. ``scale`` is the final LayerNorm's there."""

    q: Float[Tensor, "n d_head"]
    k: Float[Tensor, "n position d_head"]
    v: Float[Tensor, "n position d_head"]
    pattern: Float[Tensor, "n query key"]
    scale: float


@probes.exact
def explain_head(
    model: HookedModel, head: str, episodes: int = 512, seed: int = 0, label_ranks: LabelRanks | None = None
) -> HeadExplanation:
    """What a head looks for from the query (its QK circuit), and what it writes for a label (its OV circuit).

    Its real queries, keys and values are averaged over ICL episodes, by class or by label, and then multiplied. The
    maps show eight held-out classes and eight labels, in episodes that pair each class with each label equally often.
    The ranks come from ordinary episodes, over all the labels of the band that those show.

    Args:
        model: A model from `load` or `train_model`.
        head: Its name, such as ``L5H6``.
        episodes: Episodes behind the ranks and the scores. The maps get as many, rounded up to fill their design.
        seed: The seed of the episodes.
        label_ranks: The band of the labels. By default, the middle ranks.

    Returns:
        A `HeadExplanation`.

    Examples:
        >>> mechicl.explain_head(model, "L1H0", episodes=64).roles
        ['induction']
    """
    require_studiable(model, "what a head writes never reaches the logits")
    episodes = checked_count("episodes", episodes, least=2)
    seed = checked_seed(seed)
    heads = model.all_head_labels()
    if not isinstance(head, str) or head not in heads:
        raise MechiclError(f"{model.cfg.model_name} has no head {head!r:.40}: name one from L0H0 to {heads[-1]}.")
    layer, index = divmod(heads.index(head), model.cfg.n_heads)
    layout = model.sampler.layout
    label_ranks = layout.middle_ranks() if label_ranks is None else label_ranks
    ordinary = sample_episodes(model, "icl", episodes, seed=seed, label_ranks=label_ranks)
    # A character's turns and flips are adjacent, so the classes are spread out to show different characters.
    classes = _spread(layout.heldout, model)
    labels = _spread(layout.labels_at(label_ranks), model)
    crossed = _crossed(model, classes, labels, episodes, seed)
    found = _activations(model, crossed, layer, index)

    queries = _means(found.q, crossed.classes[:, -1]) / math.sqrt(model.cfg.d_head)
    keys = {
        "previous_class": _means(found.k[:, 1::2], crossed.classes[:, :-1]),
        "label": _means(found.k[:, 1::2], crossed.labels[:, :-1]),
        "image_class": _means(found.k[:, :-1:2], crossed.classes[:, :-1]),
    }
    qk = {
        name: probes.Result.exact(
            "attention score",
            {"query_class": classes.tolist(), name: (labels if name == "label" else classes).tolist()},
            queries @ (means - means.mean(dim=0)).T,
            len(crossed),
        )
        for name, means in keys.items()
    }
    W_O = model.get_parameter(f"blocks.{layer}.attn.W_O")[index]

    def logits_of(values: Float[Tensor, "label d_head"], of: Int[Tensor, " label"]) -> Float[Tensor, "label label"]:
        """What each label's value adds to those labels' logits, beyond what their mean does."""
        return (values - values.mean(dim=0)) @ W_O @ folded_unembedding(model)[0][of].T

    ov = logits_of(_means(found.v[:, 1::2], crossed.labels[:, :-1]), labels) / found.scale
    usual = _activations(model, ordinary, layer, index)
    shown = ordinary.labels[:, :-1].unique()
    gain = model.get_parameter(f"blocks.{layer}.ln1.w")
    W_V = fold_norm(gain, model.get_parameter(f"blocks.{layer}.attn.W_V")[index])
    values = {"streams": _means(usual.v[:, 1::2], ordinary.labels[:, :-1]), "embeddings": model.W_E[shown] @ W_V}
    strengths = head_strengths(model, ordinary[:EFFECT_EPISODES], layers=layer)
    pattern = usual.pattern.mean(dim=0)
    positions = list(range(len(pattern)))
    return HeadExplanation(
        head=head,
        scores={name: mean_of(pattern_score(usual.pattern, ordinary, name)) for name in PATTERNS},
        strength=Estimate.of(of_head(strengths, head)),
        attention=probes.Result.exact("attention", {"query": positions, "key": positions}, pattern, episodes),
        qk=qk,
        ov=probes.Result.exact("logits", {"label_read": labels.tolist(), "output": labels.tolist()}, ov, len(crossed)),
        ranks={name: _own_ranks(logits_of(each, shown)).tolist() for name, each in values.items()},
        clamped=any((clamp.layer, clamp.head) == (layer, index) for clamp in model.config.clamps),
        pictures=Pictures.of(model, model.sampler.starts[classes]),
    )


def _spread(ids: range, model: HookedModel) -> Int[Tensor, " shown"]:
    count = min(_SHOWN, len(ids))
    return torch.tensor([ids[index * len(ids) // count] for index in range(count)], device=model.cfg.device)


def _crossed(
    model: HookedModel, classes: Int[Tensor, " class"], labels: Int[Tensor, " label"], least: int, seed: int
) -> Episodes:
    """ICL episodes in which a class says nothing about its label, so that a mean by either holds none of the other."""
    cells = len(classes) * len(labels)
    row = torch.arange(math.ceil(least / cells) * cells, device=classes.device)[:, None]
    order = sample_episodes(model, "icl", len(row), seed=seed).classes
    matches = order == order[:, -1:]

    def dealt(ids: Tensor, own: Tensor) -> Tensor:
        other = own + 1 + row // cells % (len(ids) - 1)
        return ids[torch.where(matches, own, other) % len(ids)]

    shown_classes = dealt(classes, row)
    shown_labels = dealt(labels, row // len(classes))
    images = model.sampler.images(shown_classes, stream(seed, "crossed images", device=model.cfg.device))
    return Episodes(interleave(images, shown_labels), shown_classes, shown_labels)


def _activations(model: HookedModel, episodes: Episodes, layer: int, head: int) -> _Activations:
    names = [*(f"blocks.{layer}.attn.hook_{part}" for part in ("q", "k", "v", "pattern")), "ln_final.hook_scale"]
    parts = []
    for batch in episodes.split(BATCH):
        cache = probes.record(model, batch.tokens, names)[1]
        q, k, v, pattern, scale = (cache[name] for name in names)
        kept = q[:, -1, head], k[:, :, head], v[:, :, head], pattern[:, head], scale[:, -1]
        # A view would keep every head's activations alive.
        parts.append([each.clone() for each in kept])
    q, k, v, pattern, scale = map(torch.cat, zip(*parts, strict=True))
    return _Activations(q, k, v, pattern, scale.mean().item())


def _means(vectors: Float[Tensor, "*shape d_head"], groups: Int[Tensor, "*shape"]) -> Float[Tensor, "group d_head"]:
    """For each group, in rising order."""
    _, group, counts = groups.flatten().unique(return_inverse=True, return_counts=True)
    sums = vectors.new_zeros(len(counts), vectors.shape[-1]).index_add(0, group, vectors.flatten(0, -2))
    return sums / counts[:, None]


def _own_ranks(logits: Float[Tensor, "label label"]) -> Float[Tensor, " label"]:
    """Each label's place among the logits that reading it writes. Ties share theirs, so a dead head is at chance."""
    own = logits.diagonal()[:, None]
    return (logits > own).sum(dim=1) + ((logits == own).sum(dim=1) + 1) / 2
