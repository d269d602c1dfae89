"""Edge pruning: learning a mask over the edges by gradient descent, in the manner of Bhaskar et al. (2024).

EAP-IG scores each edge alone in the whole model, so it misses redundancy and keeps dead ends. We use its scores to
start a learned mask, whose gradients measure an edge's worth inside the circuit. Instead of penalising the mask's size,
we open a fixed number of its gates at each step.

That worth is nothing for a path that another makes redundant, and for a head that works against the answer it can be
less. Yet the model uses both. So an edge also earns a bonus for its share of the model's own effect, by EAP-IG. The
bonus goes with the square of that share, and so counts for few edges.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.graph import Edges, top
from probes.circuits.objective import empty_error, error

_CANDIDATES = 8
_FEWEST_CANDIDATES = 500
"""Only so many edges for each place in the circuit get a gate, which keeps a step cheap."""
_FIRST_SPREAD = 1.5
_RATE = 0.3
_MOMENTUM = 0.8
_MEMORY = 0.95
_SOFTNESS = 0.5
_BONUS = 0.1
"""Of the empty circuit's error, for an edge that carries the whole effect."""


class EdgeMask:
    """Each edge has a ``priority``. A circuit of some size is the edges of highest priority.

    With ``shares``, of the model's effect, edges earn their bonus.
    """

    def __init__(
        self,
        patcher: EdgePatcher,
        scores: Float[Tensor, "source destination group"],
        generator: Generator,
        objective: str,
        shares: Float[Tensor, "source destination group"] | None,
    ) -> None:
        self._bonus = None if shares is None else _BONUS * shares.nan_to_num(0).square().clamp(max=1)
        self._objective = objective
        self._patcher = patcher
        self._generator = generator
        strength = scores.abs().nan_to_num(0)
        self.priority = (_FIRST_SPREAD * (strength / strength.max()).log()).clamp(min=-30)
        # An edge that scores exactly 0 carries the same value in both runs.
        self.useful = strength > 0
        self._gain, self._square, self._seen = (torch.zeros_like(strength) for _ in range(3))
        self._batches = self._shuffled()

    def _shuffled(self) -> Iterator[int]:
        while True:
            count = len(self._patcher.batches)
            yield from torch.randperm(count, generator=self._generator, device=self._generator.device).tolist()

    def best(self, size: int) -> Edges:
        """At most ``size`` edges, all on paths to the logits. Later edges take the places of those that are on none."""
        connected = self._patcher.graph.connected
        taken = size
        chosen = connected(top(self.priority, taken, self.useful))
        while (spare := size - int(chosen.sum())) and taken < max(2 * size, 100):
            more = connected(top(self.priority, taken := taken + spare, self.useful))
            if more.sum() > size:
                break
            chosen = more
        return chosen

    def step(self, size: int, noise: float) -> None:
        """Opens about ``size`` gates at random, by priority, on one batch. An edge then rises if opening its gate
        further would do more for the error than the edges at the margin do, and falls if it would do less."""
        candidates = top(self.priority, max(_FEWEST_CANDIDATES, _CANDIDATES * size), self.useful)
        if size >= candidates.sum():
            return
        gates = self.gates(candidates, size, noise, _SOFTNESS)
        gain = self.gain(candidates, gates)
        spread = self.spread(candidates, gain, _MEMORY)
        self._gain[candidates] = self._gain[candidates].lerp(gain, 1 - _MOMENTUM)
        self.priority[candidates] += _RATE * self._gain[candidates] / (1 - _MOMENTUM ** self._seen[candidates]) / spread

    def spread(
        self, candidates: Edges, gain: Float[Tensor, " candidate"], memory: float
    ) -> Float[Tensor, " candidate"]:
        """Counts this gain in, and gives each candidate's running root mean square, as in Adam."""
        self._seen[candidates] += 1
        self._square[candidates] = self._square[candidates].lerp(gain.square(), 1 - memory)
        return (self._square[candidates] / (1 - memory ** self._seen[candidates])).sqrt() + 1e-12

    def gates(self, candidates: Edges, size: int, noise: float, softness: float) -> Float[Tensor, " candidate"]:
        """About ``size`` of them are open, at random and by priority."""
        priority = self.priority[candidates]
        lots = torch.rand(len(priority), generator=self._generator, device=self._generator.device).to(priority)
        drawn = priority + noise * lots.logit(1e-6)
        return ((drawn - drawn.topk(size + 1).values[-2:].mean()) / (softness * noise)).sigmoid()

    def gain(self, candidates: Edges, gates: Float[Tensor, " candidate"]) -> Float[Tensor, " candidate"]:
        """On the next batch, what opening each gate gains beyond those at the margin, which it would displace."""
        index = next(self._batches)
        runs = self._patcher.runs(index)
        gates = gates.clone()
        with torch.enable_grad():
            weights = torch.zeros_like(self.priority).masked_scatter(candidates, gates.requires_grad_())
            found = error(self._objective, runs, self._patcher.rerunner(candidates, weights)(index, runs))
            gradient = torch.autograd.grad(found, gates, allow_unused=True)[0] if found.requires_grad else None
        gain = torch.zeros_like(gates) if gradient is None else -gradient
        if self._bonus is not None:
            gain = gain + self._bonus[candidates] * empty_error(self._objective, runs)
        marginal = nearness(gates)
        return gain - ((marginal * gain).sum() / marginal.sum()).clamp(min=0)


def nearness(gates: Float[Tensor, " candidate"]) -> Float[Tensor, " candidate"]:
    """To the margin: 1 for a gate that is half open, and next to 0 for one that is open or shut."""
    return 4 * (gates * (1 - gates) + 1e-12)
