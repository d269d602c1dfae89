"""Running a model with the edges outside a circuit patched. TransformerLens's ``faithfulness`` is the reference."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.backends.choice import choose_backend
from probes.backends.edge_sums import Wiring
from probes.backends.paired_runs import End, PairedRuns
from probes.circuits.graph import Edges, Graph, checked_graph, ends_only
from probes.core.checks import Model, ProbeError
from probes.core.contrast import Contrast
from probes.core.metrics import Function
from probes.core.modes import probe
from probes.core.progress import progress
from probes.core.prompts import TOKENS_PER_BATCH, Batch, Mask, Positions
from probes.core.result import Result

_BYTES_PER_BATCH = 700 * 10**6
"""For a vector at each of the graph's sources and destinations, for each token, and for the logits under ``at``."""
_COPIES_OF_LOGITS = 16
"""As many arrays of their size live at once while a KL divergence and its gradient are taken, with room to spare."""

BYTES_KEPT = 600 * 10**6
"""Of runs, for a search or a test that patches the same episodes many times."""


@probe
def patch_edges(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    graph: Graph,
    circuits: Mapping[str, Edges],
    *,
    metric: str | Function = "logit_diff",
    at: Positions = None,
    normalize: bool = True,
    method: str = "auto",
    batch_size: int | None = None,
    attention_mask: Mask = None,
    corrupt_answers: Integer[Tensor, "episode ..."] | None = None,
    keep_episodes: bool = False,
) -> Result:
    """Edge patching: the metric when every edge outside a circuit carries its corrupt value.

    Args:
        graph: The graph that the circuits' masks lie over.
        circuits: A mask for each name, such as a `Circuit`'s or one from `Graph.mask`.
        normalize: Whether to give faithfulness, which is 0 for the corrupt run and 1 for the clean.
        corrupt_answers: As for `patch_activations`, but only without ``normalize``.

    Returns:
        A `Result` with the axis circuit, and the baselines ``clean`` and ``corrupt``.

    Examples:
        >>> graph = probes.Graph.of(model, 17)
        >>> round(float(probes.patch_edges(model, *pairs.arguments, graph, {"all": graph.exists}).values), 2)
        1.0
    """
    if not isinstance(circuits, Mapping) or not circuits:
        raise ProbeError("There is no named circuit to patch: give at least one, as in {'mine': circuit.mask}.")
    if normalize and corrupt_answers is not None:
        raise ProbeError("Faithfulness rests on one set of answers: leave corrupt_answers out, or normalize=False.")
    task = Contrast(model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, corrupt_answers, at=at)
    return EdgePatcher(task, graph, method, batch_size).patch(circuits, normalize, keep_episodes)


class EdgePatcher:
    """It keeps the first batches' runs, up to ``memory`` bytes, for a caller that patches them many times.

    A ``rough`` one may compute in bfloat16.
    """

    def __init__(
        self,
        task: Contrast,
        graph: Graph | None,
        method: str,
        batch_size: int | None,
        memory: int = 0,
        tokens: int = TOKENS_PER_BATCH,
        rough: bool = False,
    ) -> None:
        model = task.prompts.model
        self.graph = checked_graph(task.prompts, graph)
        layout = task.prompts.layout
        if layout and (lonely := layout.roles[(layout.roles >= 0) & (layout.partners[:, 0] < 0)]).numel():
            raise ProbeError(
                f"An edge outside a circuit carries the counterfactual's value, and that has no "
                f"{layout.role_names[lonely[0]]!r} to take it from: use counterfactuals with all the prompts' spans."
            )
        self.realigned = bool(layout and layout.realigned)
        if self.graph.by_role:
            task = copy(task)
            task.prompts = task.prompts.by_role()
        self.task = task
        self._connect = choose_backend(task.prompts, method, rough=rough).paired_runs
        numbers = model.cfg.d_model * sum(self.graph.exists.shape[:2])
        if task.metric.at is not None:
            numbers += _COPIES_OF_LOGITS * model.W_U.shape[1]
        self._sizes = batch_size, min(tokens, _BYTES_PER_BATCH // (4 * numbers))
        self.batches = task.prompts.batches(*self._sizes)
        self._kept: dict[int, PairedRuns] = {}
        self._memory = memory

    def sample(self, episodes: int, generator: torch.Generator) -> "EdgePatcher":
        """The same on a random few of the episodes, whose runs it keeps."""
        rows = torch.randperm(len(self.task.prompts), generator=generator, device=generator.device)[:episodes]
        few = copy(self)
        few.task = self.task[rows.to(self.task.prompts.tokens.device)]
        few.batches = few.task.prompts.batches(*self._sizes)
        few._kept = {}
        few._memory = _BYTES_PER_BATCH // 2
        return few

    def reversed(self) -> "EdgePatcher":
        """The same episodes the other way round: a circuit's edges carry the counterfactual into the clean run."""
        other = copy(self)
        other.task = copy(self.task)
        other.task.denoise = False
        other._kept = {}
        other._memory = 0
        return other

    def runs(self, index: int) -> PairedRuns:
        if index in self._kept:
            return self._kept[index]
        with torch.no_grad():
            runs = self._connect(self.task.sides(self.batches[index], along_clean=True))
        if (size := self._bytes_of(runs)) <= self._memory:
            self._kept[index] = runs
            self._memory -= size
        return runs

    def _bytes_of(self, runs: PairedRuns) -> int:
        """With the log-probabilities that a KL divergence leaves there. Under ``at``, they can dwarf the traces."""
        log_probs = len(runs.metric.targets) * self.task.prompts.model.W_U.shape[1] * runs.base_value.element_size()
        copies = 2 if runs.metric.kind == "kl" else 1
        # Runs in bfloat16 count double, which pays for that copy of the weights.
        traces = runs.nbytes * runs.base_value.element_size() // runs.base_end.element_size()
        return traces + runs.base_end.nbytes + runs.source_end.nbytes + copies * log_probs

    def checked(self, circuit: Any) -> Edges:
        is_mask = isinstance(circuit, Tensor) and circuit.dtype == torch.bool
        if is_mask and circuit.shape != self.graph.exists.shape:
            raise ProbeError(
                f"This mask has shape {list(circuit.shape)}, and the graph {list(self.graph.exists.shape)}: give the "
                "graph that it lies over, or make a boolean mask with graph.mask."
            )
        if not is_mask:
            raise ProbeError("A circuit must be a boolean mask over the graph's axes: make one with graph.mask.")
        return circuit.to(self.graph.exists.device) & self.graph.exists

    def patch(self, circuits: Mapping[Any, Edges], normalize: bool = True, keep_episodes: bool = False) -> Result:
        runners = [self.rerunner(self.checked(circuit)) for circuit in circuits.values()]
        gathered = self.task.gatherer(normalize, keep_episodes)
        with progress("Patching edges", len(circuits) * len(self.batches)) as advance:
            for index in range(len(self.batches)):
                runs = self.runs(index)
                values = []
                for run in runners:
                    values.append(runs.measure(run(index, runs)))
                    advance(1)
                gathered.add(
                    *map(self.batches[index].by_episode, (torch.stack(values), runs.base_value, runs.source_value))
                )
        return self.task.metric.bounded(gathered.result(self.task.metric.quantity, {"circuit": list(circuits)}))

    def rerunner(
        self, circuit: Edges, weights: Float[Tensor, "source destination group"] | None = None
    ) -> Callable[[int, PairedRuns], End]:
        """From a batch to its outcome, with the circuit's edges carrying their changes in full or by ``weights``."""
        graph = self.graph
        # Looking would make an accelerator wait, so there every edge counts as present. That changes nothing, unless
        # the counterfactual's activations were moved, and a head would not compute them again.
        links = np.ones(circuit.shape[:2], bool)
        if circuit.is_cpu or self.realigned:
            links = graph.connected(circuit).any(dim=2).cpu().numpy()

        def run(index: int, runs: PairedRuns) -> End:
            groups = self.groups(index, runs)
            carried = (circuit if weights is None else weights).to(groups) * graph.exists
            if self.ends_move(index):
                carried = carried.where(~ends_only(graph), carried.sum(dim=2, keepdim=True))
            return runs.patch_edges(Wiring(carried, links, groups))

        return run

    def ends_move(self, index: int) -> bool:
        """Whether a batch is measured elsewhere than in the last column, where the graph has the edges that end it."""
        return self.batches[index].padded or self.task.metric.at is not None

    def groups(self, index: int, runs: PairedRuns) -> Float[Tensor, "group position"]:
        batch = self.batches[index]
        groups = self.graph.groups[:, self._columns(batch)] if batch.padded or self.graph.by_role else self.graph.groups
        return groups[:, -runs.positions :].to(runs.W_O[0].dtype)

    def _columns(self, batch: Batch) -> list[int]:
        """In a graph by role, each role is a column, and the last one holds whatever follows the prompt too."""
        if not (self.graph.by_role and (layout := self.task.prompts.layout)):
            return batch.columns
        labels = self.graph.axes["position"]
        places = {role: labels.index(name) for role, name in enumerate(layout.role_names) if name in labels}
        return [places.get(role, -1) for role in batch.of(layout.roles)[0].tolist()]
