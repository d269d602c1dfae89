"""What a learned edge mask minimises."""

import torch
from jaxtyping import Float
from torch import Tensor

from probes.backends.paired_runs import End, PairedRuns
from probes.core.checks import check_choice

OBJECTIVES = ("metric", "kl", "both")


def checked_objective(objective: str | None, metric: object, usual: str) -> str:
    """By default the ``usual`` one, unless the user has chosen a metric of their own."""
    if objective is None:
        return usual if metric == "logit_diff" else "metric"
    check_choice("objective", objective, OBJECTIVES)
    return objective


def empty_error(objective: str, runs: PairedRuns) -> Float[Tensor, ""]:
    return runs.base_kl.sum() if objective == "kl" else error(objective, runs, runs.base_end)


def error(objective: str, runs: PairedRuns, end: End) -> Float[Tensor, ""]:
    """The metric's part is each episode's distance from its clean value, so overshooting gains nothing.

    In ``both``, each part is a share of the empty circuit's.
    """
    if objective == "kl":
        return runs.kl(end).sum()
    distance = (runs.measure(end) - runs.source_value).norm()
    if objective == "metric":
        return distance
    gaps = torch.stack([(runs.base_value - runs.source_value).norm(), runs.base_kl.sum()]).clamp(min=1e-6)
    return distance / gaps[0] + runs.kl(end).sum() / gaps[1]
