"""Linear read-outs: how well a classifier can tell a target from the activations at each layer and position."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Integer
from torch import Generator, Tensor

from probes.core.checks import (
    Model,
    ProbeError,
    check_choice,
    checked_generator,
    checked_indices,
    describe,
    is_integer,
    require_finite,
)
from probes.core.intervals import wilson_interval
from probes.core.model_facts import neurons_per_layer
from probes.core.modes import probe
from probes.core.progress import progress
from probes.core.prompts import Mask, Prompts, as_mask
from probes.core.result import Axes, Result
from probes.core.running import watch
from probes.core.sites import SITES

_SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "z", "neuron")
_ROUNDING = 1e-5
_CLASSIFIER = "give one of scikit-learn's classifiers, such as RidgeClassifier()"


@probe
def linear_readouts(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    targets: Integer[Tensor, "episode ..."],
    site: str = "resid_post",
    *,
    layers: Iterable[int] | int | None = None,
    positions: Iterable[int] | int | None = None,
    scored: Bool[Tensor, " episode"] | None = None,
    classifier: Any = None,
    generator: Generator | None = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
    keep_episodes: bool = False,
) -> Result:
    """Linear probing: how well a classifier tells a target from the activations at each layer and position.

    It is fitted on some episodes and scored on the others. The control is the same classifier, fitted to shuffled
    targets.

    Args:
        targets: A class for each episode, or for each token. Negative ones are left out, as padding is.
        site: ``resid_pre``, ``resid_mid``, ``resid_post``, ``attn_out``, ``mlp_out``, ``z`` or ``neuron``.
        layers: The layers to probe. By default, all.
        positions: The positions to fit at, of which -1 is the last real token. By default, all.
        scored: A mask of the episodes to score on. By default, a random half.
        classifier: An instance of one of scikit-learn's classifiers. By default, logistic regression on standardised
            activations.

    Returns:
        A `Result` of accuracies with Wilson's intervals, with the axes targets (``true`` and ``shuffled``), layer and
        position. A cell without two classes to fit or an episode to score is NaN, as is ``per_episode`` wherever an
        episode was not scored.

    Examples:
        >>> result = probes.linear_readouts(model, episodes.tokens, episodes.labels[:, -1] % 2, positions=-1)
        >>> list(result.axes)
        ['targets', 'layer', 'position']
    """
    check_choice("site", site, _SITES)
    if site == "neuron":
        neurons_per_layer(model)
    _check_classifier(classifier)
    prompts = Prompts(model, tokens, attention_mask)
    generator = checked_generator(generator)
    if not is_integer(targets) or targets.shape not in (tokens.shape[:1], tokens.shape):
        raise ProbeError(
            f"Targets must be integers of shape [{len(tokens)}] or {list(tokens.shape)}, not {describe(targets)}."
        )
    lots = torch.randperm(len(tokens), generator=generator, device=generator.device).cpu()
    if scored is None:
        scored = lots % 2 == 1
    if not (isinstance(scored, Tensor) and scored.dtype == torch.bool and scored.shape == (len(tokens),)):
        raise ProbeError(f"scored must be a boolean tensor of shape [{len(tokens)}], not {describe(scored)}.")
    axes: Axes = {
        "targets": ["true", "shuffled"],
        "layer": sorted(checked_indices("layer", layers, model.cfg.n_layers)),
    }
    axes["position"] = _listed(positions, prompts.width)
    present, columns = torch.stack([prompts.positions(at).cpu() for at in axes["position"]], dim=1).max(dim=2)
    wanted = targets.cpu().long().reshape(len(tokens), -1).expand(tokens.shape).gather(1, columns).where(present, -1)
    features = _features(prompts, [SITES[site].hook_name(layer) for layer in axes["layer"]], columns, batch_size)
    require_finite(model, features, "activations")
    hits = torch.full((len(tokens), *map(len, axes.values())), torch.nan)
    with progress("Fitting read-outs", len(features) * columns.shape[1]) as advance:
        for at, classes in enumerate(wanted.T):
            fit, test = (((classes >= 0) & side).nonzero()[:, 0] for side in (~scored.cpu(), scored.cpu()))
            for layer, activations in enumerate(features[:, :, at]):
                if len(test) and len(classes[fit].unique()) > 1:
                    for row, taught in enumerate((classes[fit], classes[fit][lots[fit].argsort()])):
                        guesses = _guess(classifier, activations[fit], taught, activations[test])
                        hits[test, row, layer, at] = (guesses == classes[test]).float()
                advance(1)
    if hits.isnan().all():
        raise ProbeError(
            "A read-out needs two classes to fit and an episode to score: give more, or more varied, ones."
        )
    hits = hits.to(prompts.tokens.device)
    accuracy = hits.nanmean(dim=0)
    count = hits.isfinite().sum(dim=0)
    each = hits if keep_episodes else None
    return Result(
        "read-out accuracy", axes, accuracy, *wilson_interval(accuracy, count), int(count.max()), per_episode=each
    )


def _check_classifier(classifier: Any) -> None:
    from sklearn.base import ClusterMixin, RegressorMixin
    from sklearn.pipeline import Pipeline

    if isinstance(classifier, type):
        raise ProbeError(f"classifier is a class, and must be an instance of it: write {classifier.__name__}().")
    last = classifier[-1] if isinstance(classifier, Pipeline) else classifier
    fits = all(hasattr(classifier, method) for method in ("fit", "predict", "get_params"))
    if classifier is not None and (not fits or isinstance(last, RegressorMixin | ClusterMixin)):
        raise ProbeError(f"{type(last).__name__} is not a classifier, so it has no accuracy: {_CLASSIFIER}.")


def _listed(positions: Any, width: int) -> list[int]:
    listed = positions.tolist() if isinstance(positions, Tensor) else range(width) if positions is None else positions
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if (
        not listed
        or as_mask(listed, width) is not None
        or any(isinstance(at, bool) or not isinstance(at, Integral) for at in listed)
    ):
        raise ProbeError("A read-out is fitted at each of its positions: give their numbers, as in positions=[0, -1].")
    return list(dict.fromkeys(map(int, listed)))


def _features(
    prompts: Prompts, names: list[str], columns: Int[Tensor, "episode chosen"], batch_size: int | None
) -> Float[Tensor, "layer episode chosen feature"]:
    found = []
    for batch in prompts.batches(batch_size):
        cache = watch(prompts.model, batch.tokens, names)[1]
        wide = batch.widen(torch.stack([cache[name].flatten(2) for name in names]), 2).float().cpu()
        rows = batch.rows if isinstance(batch.rows, slice) else batch.rows.cpu()
        found.append(wide.take_along_dim(columns[rows][None, :, :, None], dim=2))
    return torch.cat(found, dim=1)[:, prompts.order.argsort().cpu()]


def _guess(
    classifier: Any,
    seen: Float[Tensor, "fit feature"],
    classes: Int[Tensor, " fit"],
    new: Float[Tensor, "test feature"],
) -> Int[Tensor, " test"]:
    from sklearn.base import clone
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    default = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    # Rounding differs between batches, and standardising a constant feature would make that a signal.
    varies = seen.std(dim=0) > _ROUNDING * seen.abs().mean()
    fitted = clone(default if classifier is None else classifier).fit((seen * varies).double().numpy(), classes.numpy())
    guesses = torch.as_tensor(fitted.predict((new * varies).double().numpy()))
    if guesses.shape != (len(new),) or not torch.isin(guesses, classes.to(guesses)).all():
        raise ProbeError(f"{type(classifier).__name__} predicts values that are no classes: {_CLASSIFIER}.")
    return guesses
