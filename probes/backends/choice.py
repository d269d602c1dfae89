"""Choosing a probe's backend, once it is known to give right values for the model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from probes.backends.hooks import activation_patching as through_hooks
from probes.backends.hooks import scrubbing as scrubs_through_hooks
from probes.backends.hooks import shifting as shifts_through_hooks
from probes.backends.hooks.edge_patching import checked_runs, require_additive_stream
from probes.backends.paired_runs import PairedRuns
from probes.backends.weights import activation_patching as from_weights
from probes.backends.weights import scrubbing as scrubs_from_weights
from probes.backends.weights import shifting as shifts_from_weights
from probes.backends.weights.edge_patching import RunsFromWeights
from probes.backends.weights.forward import WeightsModel
from probes.backends.weights.rough import rough_if_harmless
from probes.core.checks import ProbeError, Unsupported, check_choice, check_precision
from probes.core.contrast import Patches, Shifts, Sides, Sweep
from probes.core.donors import Exchange
from probes.core.metrics import Metric
from probes.core.model_facts import mlp_stream
from probes.core.prompts import Batch, Prompts
from probes.core.sites import SITES


class Backend(NamedTuple):
    """``patch_cells`` does activation patching on one batch, and ``paired_runs`` readies one for edges and paths.

    ``shift`` runs one batch with each of several changes added at a hook, and ``scrub`` trades activations between all.
    """

    patch_cells: Callable[[Sides, Patches], Sweep]
    paired_runs: Callable[[Sides], PairedRuns]
    shift: Callable[[Sides, str, Shifts], Sweep]
    scrub: Callable[[list[Batch], Metric, list[Exchange]], Float[Tensor, "run episode"]]


def choose_backend(
    prompts: Prompts, method: str, site: str | None = None, hook: str | None = None, rough: bool = False
) -> Backend:
    """For patching a ``site``, for shifting the activation at a ``hook``, or without either, for edges and paths.

    ``fast`` runs from the weights, ``plain`` through the hooks, and ``auto`` takes the first wherever it is right.
    With ``rough``, the first may run in bfloat16.
    """
    check_choice("method", method, ("auto", "fast", "plain"))
    model = prompts.model
    hooks_only = site is not None and SITES[site].is_scale
    hooks_only = hooks_only or (hook is not None and not shifts_from_weights.reaches(hook))
    # A parallel block has no stream between its attention and its MLP.
    hooks_only = hooks_only or (str(site or hook).endswith("resid_mid") and mlp_stream(model) != "resid_mid")
    if hooks_only and method == "fast":
        raise ProbeError(f"{site or hook} is patched through the model's hooks only: leave method out.")
    if method != "plain" and not hooks_only:
        try:
            engine = WeightsModel(model, prompts.specimen())
            if rough:
                engine = rough_if_harmless(engine, prompts.specimen())
            return _bound(
                engine, from_weights.patch_cells, RunsFromWeights, shifts_from_weights.shift, scrubs_from_weights.scrub
            )
        except Unsupported:
            if method == "fast":
                raise
    if site is None and hook is None:
        check_precision(model)
        require_additive_stream(model, prompts)
    return _bound(
        model, through_hooks.patch_cells, checked_runs, shifts_through_hooks.shift, scrubs_through_hooks.scrub
    )


def _bound(subject: Any, *parts: Callable[..., Any]) -> Backend:
    return Backend(*(partial(part, subject) for part in parts))
