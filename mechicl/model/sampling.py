"""Seeded episodes over a model's classes."""

from mechicl.errors import MechiclError
from mechicl.model.episode_model import EpisodeModel
from mechicl.seeds import stream
from mechicl.task.counterfactuals import Pairs, counterfactual_of
from mechicl.task.donors import partners_of
from mechicl.task.episodes import Episodes
from mechicl.task.kinds import COUNTERFACTUALS, OF_TRAINING_CLASSES
from mechicl.task.layout import UNTRAINED, LabelRanks, Layout, Ranks
from mechicl.task.sampler import Sampler


def require_own_model(model: object) -> None:
    if not isinstance(model, EpisodeModel):
        given = repr(model) if isinstance(model, str | None) else f"a {type(model).__name__}"
        raise MechiclError(
            f"This needs a model of Omniglot-style episodes, and was given {given}: open one with mechicl.load. For "
            "a language model, use the functions of probes."
        )


def _sampler_of(model: EpisodeModel) -> Sampler:
    require_own_model(model)
    return model.sampler


def sample_episodes(
    model: EpisodeModel,
    kind: str,
    n: int,
    *,
    seed: int = 0,
    label_ranks: LabelRanks | None = None,
    class_ranks: Ranks | None = None,
    classes: int | None = None,
    examples: int | None = None,
) -> Episodes:
    """``n`` episodes over the model's classes, on its device. Rank 1 is the commonest; bands include both ends.

    - ``bursty``: the query's class three times, a second class three times and further draws, by the Zipf law.
    - ``non_bursty``: independent draws by the Zipf law.
    - ``icl``: two held-out classes, under labels 0 and 1 or two labels from ``label_ranks``.
    - ``icl_trained``: the same with two training classes, from ``class_ranks`` if given.
    - ``iwl``: training classes from ``class_ranks`` under their own labels; the query's class is not in the context.
    - ``flipped``: two training classes under each other's labels. The answer is the context's, against the weights'.
    - ``label_only``: the query's own label and another are in the context, on images of other classes.

    The last two draw their classes evenly from ``class_ranks``, or else by the Zipf law.

    The two ICL kinds show ``classes`` classes, ``examples`` times each. Either alone fills the context with the other.
    If they make fewer pairs than the model trained on, the episode is shorter, with its query at an untrained place.

    Args:
        model: A model from `load` or `train_model`.
        kind: One of the kinds above.
        n: The number of episodes.
        seed: The same seed gives the same episodes on every CPU.
        label_ranks: The band that the labels come from, as ``(first rank, last rank)``, or ``"untrained"`` for the
            labels that training never shows.
        class_ranks: The band of training classes, as ``(first rank, last rank)``.
        classes: For the two ICL kinds, the number of classes.
        examples: For the two ICL kinds, the number of images of each class.

    Returns:
        The `Episodes`, on the model's device.

    Examples:
        >>> mechicl.sample_episodes(model, "icl", 4, label_ranks="untrained").labels.min() >= 12_800
        tensor(True)
    """
    sampler = _sampler_of(model)
    rng = stream(seed, kind, device=model.cfg.device)
    return model.claim(sampler.sample(kind, n, rng, label_ranks, class_ranks, classes, examples))


def sample_pairs(
    model: EpisodeModel,
    counterfactual: str,
    n: int,
    *,
    seed: int = 0,
    label_ranks: LabelRanks | None = None,
    to_ranks: LabelRanks | None = None,
    class_ranks: Ranks | None = None,
) -> Pairs:
    """``sample_episodes(model, "icl", ...)`` and a counterfactual of each episode.

    - ``swap-labels``: the two labels change places. What is copied changes, and where to look does not.
    - ``swap-images``: the two classes change places in the context, and the labels stay. Only where to look changes.
    - ``swap-query``: the query is a new image of the other class.
    - ``remove-support``: images of a third class stand in for those that match the query.
    - ``change-rank``: two other labels, from ``to_ranks`` or else the 100 rarest, stand in for the episode's.

    Two more start from training classes under their own labels. The classes come from ``class_ranks``, or are the
    owners of ``label_ranks``, or else are the ten commonest.

    - ``swap-class``: in an IWL episode, the query becomes an image of another class that the context lacks. The
      ``answers`` are the two queries' own labels.
    - ``conflict``: the context shows two classes, and their labels change places. In ``clean`` the context agrees with
      memory, and in ``corrupt`` it contradicts it. The ``answers`` are memory's and then the contradicting context's.

    Args:
        model: A model from `load` or `train_model`.
        counterfactual: One of those above.
        n: The number of episodes.
        seed: The same seed gives the same episodes on every CPU.
        label_ranks: The band that the labels come from, as ``(first rank, last rank)``, or ``"untrained"`` for the
            labels that training never shows.
        to_ranks: For ``change-rank``, the band of the new labels.
        class_ranks: For ``swap-class`` and ``conflict``, the band of training classes.

    Returns:
        The `Pairs`, whose ``arguments`` a patching probe takes.

    Examples:
        >>> swapped = mechicl.sample_pairs(model, "swap-query", 4, label_ranks=(800, 1200))
        >>> swapped.clean.tokens[:, :-1].equal(swapped.corrupt.tokens[:, :-1])
        True
    """
    if counterfactual not in COUNTERFACTUALS:
        raise MechiclError(f"There is no counterfactual {counterfactual!r}: use one of {', '.join(COUNTERFACTUALS)}.")
    if to_ranks is not None and counterfactual != "change-rank":
        raise MechiclError(f"Only change-rank moves the labels to other ranks: leave them out for {counterfactual}.")
    sampler = _sampler_of(model)
    device = model.cfg.device
    rng = stream(seed, "pairs", device=device)
    if counterfactual not in OF_TRAINING_CLASSES:
        if class_ranks is not None:
            raise MechiclError(
                f"{counterfactual} shows held-out classes, which have no ranks: give label ranks instead."
            )
        clean = sampler.sample("icl", n, stream(seed, "icl", device=device), label_ranks)
    else:
        classes = _training_classes(sampler.layout, counterfactual, label_ranks, class_ranks)
        if counterfactual == "swap-class":
            first, second = sampler.iwl_twins(n, rng, classes)
            return Pairs(model.claim(first), model.claim(second), from_weights=True)
        sampler.check_count(n)
        clean = sampler.under_own_labels(sampler.two_of(classes, n, rng, "classes"), rng)
    return Pairs(model.claim(clean), model.claim(counterfactual_of(sampler, clean, counterfactual, to_ranks, rng)))


def sample_donors(
    model: EpisodeModel,
    kind: str,
    n: int,
    *,
    seed: int = 0,
    label_ranks: LabelRanks | None = None,
    class_ranks: Ranks | None = None,
) -> Episodes:
    """Episodes for `probes.scrub`, among which every key of `donor_keys` has a donor.

    The first half are those of `sample_episodes`. The second half show the same classes, with new images in a new
    order. In the two ICL kinds they also take another episode's labels, so that a class's donor does not bring its
    label too.

    Args:
        model: A model from `load` or `train_model`.
        kind: As for `sample_episodes`.
        n: The number of episodes, which is even.
        seed: The same seed gives the same episodes on every CPU.
        label_ranks: As for `sample_episodes`.
        class_ranks: As for `sample_episodes`.

    Returns:
        The `Episodes`, on the model's device.

    Examples:
        >>> donors = mechicl.sample_donors(model, "icl", 8, label_ranks=(800, 1200))
        >>> donors.classes[:4, -1].equal(donors.classes[4:, -1])
        True
    """
    sampler = _sampler_of(model)
    sampler.check_count(n)
    if n % 2:
        raise MechiclError(f"Each episode comes with a partner, so {n} of them cannot be drawn: give an even number.")
    first = sample_episodes(model, kind, n // 2, seed=seed, label_ranks=label_ranks, class_ranks=class_ranks)
    rng = stream(seed, "donors", device=model.cfg.device)
    return model.claim(Episodes.join([first, partners_of(sampler, first, kind in ("icl", "icl_trained"), rng)]))


def _training_classes(layout: Layout, name: str, label_ranks: LabelRanks | None, class_ranks: Ranks | None) -> range:
    if any(isinstance(ranks, str) and ranks == UNTRAINED for ranks in (label_ranks, class_ranks)):
        raise MechiclError(f"{name} tests recall, which untrained labels cannot have: give a band of ranks.")
    if class_ranks is not None:
        if label_ranks is not None:
            raise MechiclError(
                f"In {name} the classes bring their own labels: give class ranks or label ranks, not both."
            )
        return layout.classes_at(class_ranks)
    labels = layout.labels_at(layout.commonest_ranks() if label_ranks is None else label_ranks)
    each = layout.labels_per_class
    return range(labels[0] // each, labels[-1] // each + 1)
