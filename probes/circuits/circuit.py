"""A set of edges that a search found."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, final

from probes.circuits import mib
from probes.circuits.graph import Edges, Graph, top
from probes.circuits.scrutiny import CircuitTests
from probes.core.checks import ProbeError, check_choice, check_count
from probes.core.result import Result, save_figure
from probes.core.saving import Origin, save, write_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from probes.circuits.diagram import Diagram

_READABLE_ARROWS = 30
_MOST_ARROWS = 1000

Roles = Mapping[str, Iterable[str]]
"""For each role's name, its heads or MLPs, as in ``{"induction": ["L1H3", "L1H6"]}``."""


@final
@dataclass(frozen=True, eq=False)
class Circuit:
    """A set of edges that `find_circuit` or `rank_edges` found.

    Attributes:
        graph: The graph that was searched.
        mask: The circuit's edges, over the graph's axes.
        scores: The result of `attribute_edges` that the search started from.
        tests: Its `CircuitTests`, whose ``verdict`` says in words whether they agree.
        stable: After ``stability=True``, those of its edges that all three further searches found too.
        overlap: After ``stability=True``, the edges that two searches share, over the edges that either has (Jaccard's
            index), between ``seeds`` and between ``halves`` of the prompts.
        origin: The model's name and the seeds, as in a `Result`.

    Examples:
        >>> circuit = probes.find_circuit(model, *pairs.arguments, max_edges=100, trials=0)
        >>> circuit.graph.edges(circuit.mask)[-1].destination
        'logits'
        >>> figure = circuit.plot(roles={"induction": ["L1H0", "L1H1"]})
    """

    graph: Graph
    mask: Edges
    scores: Result
    tests: CircuitTests | None = None
    stable: Edges | None = None
    overlap: dict[str, float] | None = None
    origin: Origin = field(default_factory=dict)

    @property
    def size(self) -> int:
        return int(self.mask.sum())

    def strongest(self, size: int) -> Edges:
        """The ``size`` edges of the whole graph whose scores are largest in magnitude."""
        check_count("size", size, least=0)
        return top(self.scores.values.abs(), min(size, self.mask.numel()), self.graph.exists)

    def save(self, path: str | os.PathLike[str], format: str = "probes") -> None:
        """As JSON, with its scores and tests, which `load` reads.

        The ``format`` ``mib`` is that of EAP-IG and MIB. It holds no tests, and only a circuit of `Graph.whole`.
        """
        check_choice("format", format, ("probes", "mib"))
        if format == "mib":
            write_json(path, mib.encode(self.graph, self.mask, self.scores.values))
            return
        exists = self.graph.exists
        # Most cells of the graph's axes are no edge, so the scores are stored as a list of those that are.
        scores = Result(
            self.scores.quantity,
            {},
            self.scores.values[exists],
            self.scores.low[exists],
            self.scores.high[exists],
            self.scores.episodes,
            self.scores.baselines,
        )
        content = {
            "graph": self.graph.to_dict(),
            "edges": self.graph.edges(self.mask),
            "scores": scores.to_dict(),
            "tests": self.tests and self.tests.to_dict(),
            "stable": None if self.stable is None else self.graph.edges(self.stable),
            "overlap": self.overlap,
        }
        save(path, "circuit", self.origin, content)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        roles: Roles | None = None,
        merge: bool = False,
        most_arrows: int = _READABLE_ARROWS,
    ) -> "Figure":
        """A diagram from the embedding up to the logits, saved to ``path`` if given.

        Heads are coloured by their ``roles``, or with ``merge`` drawn as one box for each. A head with several roles
        takes the first. An arrow's width shows the scores of its edges, and up to ``most_arrows`` are drawn, which
        may be 1,000: the widest, each with its strongest way on to the logits. The title says what is left out.
        After ``stability=True``, an arrow without a stable edge is pale.
        """
        figure = self._diagram(roles, merge, most_arrows).figure()
        if path is not None:
            save_figure(figure, path)
        return figure

    def draw(
        self, ax: "Axes", *, roles: Roles | None = None, merge: bool = False, most_arrows: int = _READABLE_ARROWS
    ) -> None:
        """Draws that diagram into a figure of your own."""
        self._diagram(roles, merge, most_arrows).draw(ax)

    def _diagram(self, roles: Roles | None, merge: bool, most_arrows: int) -> "Diagram":
        from probes.circuits.diagram import Diagram

        check_count("most_arrows", most_arrows, most=_MOST_ARROWS)
        if merge and roles is None:
            raise ProbeError("Merging needs to know the heads' roles: give roles={'induction': ['L1H3', 'L1H6']}.")
        listed = isinstance(roles, Mapping) and all(isinstance(each, Iterable) for each in roles.values())
        if roles is not None and not listed:
            raise ProbeError("roles maps each role's name to its members: give roles={'induction': ['L1H3', 'L1H6']}.")
        role_of: dict[str, str] = {}
        for role, members in (roles or {}).items():
            for member in [members] if isinstance(members, str) else members:
                if member not in self.graph.axes["source"][1:]:
                    raise ProbeError(
                        f"The role {role!r} lists {member!r}, which is no head or MLP of this graph: give each role's "
                        "name with its members, as in roles={'induction': ['L1H3', 'L1H6']}."
                    )
                role_of.setdefault(member, str(role))
        strengths = self.scores.values[self.mask].abs().nan_to_num(0).tolist()
        edges = dict(zip(self.graph.edges(self.mask), strengths, strict=True))
        stable = None if self.stable is None else set(self.graph.edges(self.stable))
        return Diagram(self.graph, edges, role_of, [*map(str, roles or {})], merge, most_arrows, stable)
