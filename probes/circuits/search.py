"""Finding a circuit by EAP-IG and edge pruning: the smallest that is faithful enough, or the best of a size."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from numbers import Real

import torch
from jaxtyping import Integer
from torch import Generator, Tensor

from probes.circuits.circuit import Circuit
from probes.circuits.edge_attribution_patching import converged_scores
from probes.circuits.edge_patching import BYTES_KEPT, EdgePatcher
from probes.circuits.edge_pruning import EdgeMask
from probes.circuits.graph import Edges, Graph, places_by
from probes.circuits.objective import checked_objective, error
from probes.circuits.resampling import agreement, repeats, split
from probes.circuits.scrutiny import HALF, examine, profile, shares, warn_if_misleading
from probes.core.checks import Model, ProbeError, check_count, check_differentiable, checked_generator
from probes.core.contrast import Contrast
from probes.core.metrics import Function
from probes.core.modes import probe
from probes.core.moments import NoGap
from probes.core.progress import progress
from probes.core.prompts import Mask, Positions
from probes.integrated_gradients import MOST_STEPS

_MOST_TRIALS = 100_000
_TOKENS_PER_STEP = 550
_STEPS_PER_TRIAL = 2
_FIRST_SHRINK = 0.7
_LAST_SHRINK = 0.99
_PATIENCE = 4
_FIRST_NOISE = 1.0
_LAST_NOISE = 0.2
_EVERY_PREFIX = 1000
"""Each prefix of the ranking up to this size is tried. Longer ones are tried at steps of a five-hundredth."""
_SCREEN = 32
_SLACK = 0.05
"""So many episodes can rule a circuit out, if it misses by twice their interval's half-width and the slack."""


@probe
def find_circuit(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    graph: Graph | None = None,
    *,
    keep: float = 0.9,
    max_edges: int | None = None,
    steps: int = 5,
    trials: int = 60,
    objective: str | None = None,
    held_out: int | None = None,
    stability: bool = False,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    method: str = "auto",
    generator: Generator | None = None,
    batch_size: int | None = None,
    attention_mask: Mask = None,
) -> Circuit:
    """Finds a small set of edges that does the model's work, by EAP-IG and then edge pruning.

    EAP-IG scores each edge alone, so it misses redundancy and keeps dead ends. Its scores start a learned edge mask.

    Args:
        graph: The edges to consider. By default, those of ``Graph.of(model, length)``.
        keep: Find the smallest circuit whose faithfulness has a 95% interval above this, and overshoots 1 by no more
            than this falls short of it. Its edges must also carry half of the counterfactual's effect into the clean
            run, which they cannot without a redundant path.
        max_edges: Instead, find the circuit of at most this size whose metric is closest to the clean run's, episode by
            episode.
        steps: The steps of EAP-IG, as for `attribute_edges`.
        trials: The most rounds of training the mask, of two gradient steps each, up to 100,000. 0 gives EAP-IG's
            strongest edges, less those on no path to the logits.
        objective: What to bring close to the clean run's: the ``metric``, the whole output (``kl``), or ``both``.
            With the last two, ``keep`` also asks that at most half of the empty circuit's KL is left. By default it is
            ``both``, or any metric that you give in place of ``logit_diff``. Giving ``metric`` here asks for that one
            number alone: such a circuit may overshoot, and leaves out what is redundant.
        held_out: How many of the prompts to keep from the search, for its tests. By default a sixth, up to 64, if there
            are 24 or more.
        stability: Whether to search three more times at the size found: with another seed, and on each half of the
            prompts.
        metric: ``logit_diff``, ``margin``, ``log_prob`` or ``kl``; or a smooth function of ``(logits, answers)`` that
            gives a value for each episode.

    Returns:
        A `Circuit`, with its tests. There is a warning if it matches the metric and not the output.

    Examples:
        >>> circuit = probes.find_circuit(model, *pairs.arguments, max_edges=100, trials=0)
        >>> 0 < circuit.size <= 100
        True
    """
    if max_edges is not None:
        check_count("max_edges", max_edges)
    elif not isinstance(keep, Real | Tensor) or not 0 < float(keep) < 1:
        raise ProbeError(f"keep={keep!r} is out of range: give a number between 0 and 1.")
    check_count("steps", steps, least=0, most=MOST_STEPS)
    check_count("trials", trials, least=0, most=_MOST_TRIALS)
    task = Contrast(model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, smooth=True, at=at)
    check_differentiable(model)
    draws = checked_generator(generator)
    aim = checked_objective(objective, metric, "both")
    searched, tested = split(task, held_out, draws)

    def begin(part: Contrast) -> "Search":
        patcher = EdgePatcher(part, graph, method, batch_size, BYTES_KEPT, _TOKENS_PER_STEP)
        return Search(patcher, steps, draws, aim, complete=objective != "metric")

    search = begin(searched)
    if max_edges is None:
        mask = search.smallest(keep, trials)
    elif not (mask := search.closest(min(int(max_edges), search.whole.size), trials)).any():
        raise ProbeError(
            f"Within max_edges={max_edges}, the strongest edges form no whole path from the embedding to the logits, "
            "so there is no circuit: allow more edges."
        )
    tester = search.patcher if tested is searched else EdgePatcher(tested, graph, method, batch_size)
    warn_if_misleading(tests := examine(tester, mask, draws, fresh=tested is not searched))
    circuit = replace(search.whole, mask=mask, tests=tests)
    if not stability:
        return circuit
    again = repeats(searched, lambda part: begin(part).closest(max(1, circuit.size), trials), draws)
    stable, overlap = agreement(mask, *again)
    return replace(circuit, stable=stable, overlap=overlap)


class Search:
    """A ``complete`` one also keeps redundant paths, and those that work against the answer."""

    def __init__(self, patcher: EdgePatcher, steps: int, generator: Generator, objective: str, complete: bool) -> None:
        self._complete = complete
        self._objective = objective
        self.patcher = patcher
        self._graph = patcher.graph
        self._generator = generator
        # This refuses, before any search, if the two runs do not differ.
        patcher.patch({"none": torch.zeros_like(self._graph.exists)})
        self.whole = Circuit(self._graph, self._graph.exists, converged_scores(patcher, steps))
        if not self.whole.scores.values.nan_to_num(0).any():
            raise ProbeError("Every edge scores 0, so nothing guides a search: use a metric that has a slope.")
        self._places = places_by(-self.whole.scores.values.abs().nan_to_num(-1))
        scores = self.whole.scores
        used = scores.values / (scores.baselines["clean"] - scores.baselines["corrupt"])
        self._mask = EdgeMask(patcher, scores.values, generator, objective, used if complete else None)
        self._failed: set[bytes] = set()

    def smallest(self, keep: float, trials: int) -> Edges:
        """Each trial trains the gates for a circuit smaller than the best so far. If some fail, it asks for less."""
        best = self._passing_prefix(keep)
        shrink = _FIRST_SHRINK
        failures = 0
        with progress("Shrinking the circuit", trials) as advance:
            for trial in range(trials):
                if not (size := int(int(best.sum()) * shrink)) or shrink > _LAST_SHRINK:
                    break
                self._train(size, trial / trials)
                if self._passes(smaller := self._mask.best(size), keep):
                    best = smaller
                    failures = 0
                elif (failures := failures + 1) == _PATIENCE:
                    shrink **= 0.5
                    failures = 0
                advance(1)
        size = 1
        while (prefix := self._prefix(size)).sum() < best.sum():
            if self._passes(prefix, keep):
                return prefix
            size += max(1, 2 * size // _EVERY_PREFIX)
        return best

    def closest(self, size: int, trials: int) -> Edges:
        """The gates start with three times the room, and have the final size for the last two fifths of the trials."""
        with progress("Learning the edge mask", trials) as advance:
            for trial in range(trials):
                self._train(round(size * 3 ** max(0, 1 - trial / trials / 0.6)), trial / trials)
                advance(1)
        return min(self._prefix(size), self._mask.best(size), key=self._error) if trials else self._prefix(size)

    def _train(self, size: int, done: float) -> None:
        for _ in range(_STEPS_PER_TRIAL):
            self._mask.step(size, _FIRST_NOISE * (_LAST_NOISE / _FIRST_NOISE) ** max(0, 2 * done - 1))

    def _prefix(self, size: int) -> Edges:
        return self._graph.connected(self._places < size)

    def _passing_prefix(self, keep: float) -> Edges:
        size = 16
        while not self._passes(prefix := self._prefix(size), keep):
            if size >= self.whole.size:
                raise ProbeError(f"Rounding keeps even the whole model from keep={keep}: lower it.")
            size *= 2
        return prefix

    def _error(self, mask: Edges) -> float:
        rerun = self.patcher.rerunner(mask)
        # The metric's error is a norm over the episodes, so the batches' add as squares.
        power = 2 if self._objective == "metric" else 1
        total = 0.0
        for index in range(len(self.patcher.batches)):
            runs = self.patcher.runs(index)
            total += float(error(self._objective, runs, rerun(index, runs))) ** power
        return total

    @cached_property
    def _screen(self) -> EdgePatcher | None:
        return self.patcher.sample(_SCREEN, self._generator) if len(self.patcher.task.prompts) > 2 * _SCREEN else None

    def _passes(self, mask: Edges, keep: float) -> bool:
        """Passing takes every episode. A circuit that falls far short on a random few fails without the others."""
        if (key := mask.nonzero().cpu().numpy().tobytes()) in self._failed or not key:
            return False
        self._failed.add(key)
        with suppress(NoGap):
            if self._screen and (few := self._screen.patch({0: mask})).high + (few.high - few.values) + _SLACK < keep:
                return False
        if self._objective == "metric":
            result = self.patcher.patch({0: mask})
            near = True
        else:
            values, divergence, _ = profile(self.patcher, {0: mask})
            result = shares(values, "", {"circuit": [0]})
            near = bool(divergence[2].sum() <= HALF * divergence[0].sum())
        passes = near and bool((result.low if result.episodes > 1 else result.values) >= keep)
        if passes and self._complete:
            passes = bool(result.values <= 2 - keep) and self._works_in_reverse(mask)
        if passes:
            self._failed.remove(key)
        return passes

    def _works_in_reverse(self, mask: Edges) -> bool:
        """Where either of two paths is enough for the answer, it takes both to undo it."""
        return bool(self.patcher.reversed().patch({0: mask}).values >= HALF)
