"""The lead of the label that won one episode, split among what wrote it and what those read."""

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

import probes
from mechicl.errors import MechiclError
from mechicl.model.embedding import FIRST_ADDED
from mechicl.model.hooked import HookedModel
from mechicl.studies.episode.result import Candidate, EpisodeExplanation, Source
from mechicl.studies.prediction.study import OwnEpisode
from mechicl.studies.shared.checks import require_studiable
from mechicl.studies.shared.pictures import Pictures
from mechicl.task.episodes import Episodes


@probes.exact
def explain_episode(model: HookedModel, episode: Episodes) -> EpisodeExplanation:
    """Why the model gave its answer: the label that won, set against the right one.

    If the answer is right, or none was given as right, it is set against the runner-up. Its lead in logits is split
    exactly by `probes.attribute_logits`. That counts what each part writes straight to the logits, and so gives an
    early head no credit for what it tells later ones.

    Args:
        model: A model from `load` or `train_model`.
        episode: One episode, such as ``episodes[6]``, ``pairs[6].corrupt`` or the result of `make_episode`.

    Returns:
        An `EpisodeExplanation`.

    Examples:
        >>> why = mechicl.explain_episode(model, episodes[6])
        >>> why.answer == model(episodes[6].tokens)[0, -1].argmax(), why.lead > 0
        (tensor(True), True)
    """
    require_studiable(model, "its logits are no sum of its parts")
    tokens = _checked_tokens(model, episode)
    context = tokens[0, 1::2].tolist()
    hooks = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    [logits], cache = probes.record(model, tokens, hooks)
    answer, runner_up = logits.topk(2).indices.tolist()
    right = _right_label(model, episode, answer)
    rival = runner_up if right in (answer, None) else right
    assert rival is not None

    names, by_position, _ = probes.logit_parts(model, tokens, tokens.new_tensor([[answer, rival]]), "position")
    parts = dict(zip(names, by_position[..., 0].cpu(), strict=True))
    heads = torch.stack([parts.pop(name) for name in model.all_head_labels()])
    attention = torch.cat([cache[name][0, :, -1] for name in hooks]).cpu()
    places = _places(tokens[0].cpu(), answer, rival)
    masks = torch.stack(list(places.values()))
    read = einsum(heads, masks.to(heads), "head position, place position -> place")
    mlps = [parts.pop(f"L{layer}MLP").sum().item() for layer in range(model.cfg.n_layers) if not model.cfg.attn_only]
    sources = dict(zip(places, read.tolist(), strict=True))
    if mlps:
        sources[Source.MLPS] = sum(mlps)
    sources[Source.EMBEDDING] = parts.pop("embedding").sum().item()
    sources[Source.BIASES] = sum(part.sum().item() for part in parts.values())
    layers = {"heads": heads.view(model.cfg.n_layers, -1).sum(dim=1).tolist()} | ({"MLP": mlps} if mlps else {})

    def by_head(values: Float[Tensor, " head"]) -> dict[str, float]:
        return dict(zip(model.all_head_labels(), values.tolist(), strict=True))

    shown = (Source.ANSWER, Source.RIVAL)
    return EpisodeExplanation(
        answer=answer,
        right=right,
        rival=rival,
        lead=(logits[answer] - logits[rival]).item(),
        context=context,
        labels=_candidates(model, episode, logits, [answer, rival, *context]),
        layers=layers,
        sources=sources,
        heads=by_head(heads.sum(dim=1)),
        attention={place: by_head(attention[:, mask].sum(dim=1)) for place, mask in places.items() if place in shown},
        pictures=Pictures.of(model, tokens[0, ::2]),
    )


def _checked_tokens(model: HookedModel, episode: Episodes) -> Int[Tensor, "1 position"]:
    if not isinstance(episode, Episodes):
        raise MechiclError(
            f"This needs an episode with its labels, and was given a {type(episode).__name__}: give episodes[6], "
            "pairs[6].clean, or what make_episode returned."
        )
    if len(episode) != 1:
        raise MechiclError(f"This explains one episode, and was given {len(episode):,}: pick one, as in episodes[0].")
    tokens = model.to_tokens(episode.tokens)
    labels = episode[:].labels.to(tokens.device)
    if tokens.shape[1] < 3 or tokens.shape[1] != 2 * labels.shape[1] - 1 or not tokens[:, 1::2].equal(labels[:, :-1]):
        raise MechiclError("An episode is image-label pairs and then a query: cut tokens, classes and labels alike.")
    return tokens


def _right_label(model: HookedModel, episode: Episodes, answer: int) -> int | None:
    """Where the context does not show the query's class, nothing says which of that class's labels holds."""
    if isinstance(episode, OwnEpisode) and not episode.has_answer:
        return None
    right = int(episode[:].labels[0, -1])
    classes = episode[:].classes[0]
    sampled = bool((episode.tokens < FIRST_ADDED).all())
    if sampled and classes[-1] not in classes[:-1]:
        owners = {label // model.sampler.layout.labels_per_class for label in (answer, right)}
        if owners == {int(classes[-1])}:
            return answer
    return right


def _places(tokens: Int[Tensor, " position"], answer: int, rival: int) -> dict[Source, Tensor]:
    """Masks that share out the positions. A kind of place that the episode lacks is left out."""
    position = torch.arange(len(tokens))
    is_label = position % 2 == 1
    is_query = position == len(tokens) - 1
    places = {
        Source.ANSWER: tokens == answer,
        Source.RIVAL: tokens == rival,
        Source.OTHER_LABELS: is_label & (tokens != answer) & (tokens != rival),
        Source.IMAGES: ~is_label & ~is_query,
        Source.QUERY: is_query,
    }
    return {place: mask for place, mask in places.items() if mask.any()}


def _candidates(
    model: HookedModel, episode: Episodes, logits: Float[Tensor, " label"], labels: list[int]
) -> dict[int, Candidate]:
    written = {label: name for name, label in episode.ids.items()} if isinstance(episode, OwnEpisode) else {}
    probabilities = logits.softmax(dim=0)
    return {
        label: Candidate(
            name=name if isinstance(name := written.get(label), str) else None,
            rank=model.sampler.layout.rank_of(label) if model.has_classes else None,
            logit=logits[label].item(),
            probability=probabilities[label].item(),
        )
        for label in labels
    }
