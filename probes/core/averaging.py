"""The loop of every probe: measure each batch without its padding, and average over the episodes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from jaxtyping import Float
from torch import Tensor

from probes.core.checks import ProbeError, describe
from probes.core.modes import exact
from probes.core.moments import Mean
from probes.core.progress import progress
from probes.core.prompts import Batch, Prompts
from probes.core.result import Axes, Result

Values = Float[Tensor, "*cell n"]
Measured = Values | tuple[Values, Mapping[str, Float[Tensor, " n"]]]
"""A batch's values, alone or with those of some baselines by name."""


@exact
def average(
    prompts: Prompts,
    measure: Callable[[Batch], Measured],
    quantity: str,
    axes: Axes | None = None,
    *,
    batch_size: int | None = None,
    keep_episodes: bool = False,
) -> Result:
    """Makes a probe of a function of one batch: it brings padding, batches, a progress bar and intervals.

    Args:
        prompts: The episodes.
        measure: From a `Batch` to its values, with the ``axes`` first and its episodes last. It may also return, as
            a second item, a dictionary of baselines with a value for each episode.
        quantity: What the values are.
        axes: Each dimension's name, in order, and the labels along it.

    Returns:
        A `Result` of means over the episodes.

    Examples:
        >>> def largest_logit(batch):
        ...     return probes.last_logits(model, batch).amax(dim=1)
        >>> probes.average(probes.Prompts(model, episodes.tokens), largest_logit, "largest logit").episodes
        16
    """
    axes = {name: list(labels) for name, labels in (axes or {}).items()}
    mean = Mean(prompts.order if keep_episodes else None)
    baselines: dict[str, Mean] = defaultdict(Mean)
    for batch in each_batch(prompts, f"Measuring {quantity}", batch_size):
        found = measure(batch)
        values, beside = found if isinstance(found, tuple) else (found, {})
        mean.add(batch.by_episode(_checked(values, [*map(len, axes.values()), len(batch.tokens)])))
        for name, baseline in beside.items():
            baselines[name].add(batch.by_episode(_checked(baseline, [len(batch.tokens)])))
    return mean.result(quantity, axes, **{name: baseline.value for name, baseline in baselines.items()})


def each_batch(prompts: Prompts, description: str, batch_size: int | None) -> Iterator[Batch]:
    """The batches, under a progress bar."""
    with progress(description, len(prompts)) as advance:
        for batch in prompts.batches(batch_size):
            yield batch
            advance(len(batch.tokens) // (1 + batch.forked))


def _checked(values: object, shape: list[int]) -> Tensor:
    if not isinstance(values, Tensor) or list(values.shape) != shape:
        raise ProbeError(
            f"measure gave {describe(values)}: return a tensor of shape {shape}, with the axes first and the batch's "
            "episodes last."
        )
    return values
