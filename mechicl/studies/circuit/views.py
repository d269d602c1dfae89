"""A circuit's diagram, beside its faithfulness curve, and its tables."""

from collections import defaultdict

from matplotlib.figure import Figure

from mechicl.studies.circuit.study import CircuitStudy
from mechicl.text import interval, print_table, print_text

_MOST_ROWS = 30
_MOST_ARROWS = {True: 30, False: 60}
_ARROWS_ON_A_PAGE = 16
_ROLES = ("induction", "previous-token", "same-class")


def plot_circuit(study: CircuitStudy, merge: bool = True) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    grid = figure.add_gridspec(3, 2, width_ratios=(2.3, 1), height_ratios=(1, 3, 1))
    if study.circuit is not None:
        diagram = figure.add_subplot(grid[:, 0])
        study.circuit.draw(diagram, roles=_roles(study, merge), merge=merge, most_arrows=_MOST_ARROWS[merge])
        diagram.set_title(f"{study.counterfactual}: {diagram.get_title()}", size=10)
    study.curve.draw(curve := figure.add_subplot(grid[1, 1]))
    for name, marker in (("circuit", "*"), ("random", "x"), ("removed", "s")):
        value = float(study.faithfulness.select(circuit=name).values)
        curve.plot(len(study.edges), value, marker, color="k", fillstyle="none", markersize=9, label=name)
    curve.set(ylabel="faithfulness on fresh episodes", xlabel="strongest edges kept")
    curve.legend(frameon=False, fontsize=8)
    return figure


def plot_diagram(study: CircuitStudy) -> Figure:
    """The diagram alone, as large as it needs to be. It has few arrows, so as to fit a page."""
    assert study.circuit is not None
    return study.circuit.plot(roles=_roles(study, merge=True), merge=True, most_arrows=_ARROWS_ON_A_PAGE)


def _roles(study: CircuitStudy, merge: bool) -> dict[str, list[str]]:
    """Merged boxes hold one layer's heads, so that every arrow still points up. Listing every role fixes its colour."""
    roles = defaultdict(list, {f"{role} heads" if merge else role: list[str]() for role in (*_ROLES, "other")})
    for head in (node for node in study.nodes if not node.endswith("MLP")):
        role = next((role for role in _ROLES if role in study.roles.get(head, [])), "other")
        if merge:
            roles[f"{role} heads, layer {head[1:].partition('H')[0]}"].append(head)
        elif role != "other":
            roles[role].append(head)
    return roles


def show_circuit(study: CircuitStudy) -> None:
    size, baselines = len(study.edges), study.faithfulness.baselines
    strongest = set(sorted(study.edges, key=lambda edge: -abs(study.edges[edge]))[:_MOST_ROWS])
    if size > _MOST_ROWS:
        print(f"\nThe {_MOST_ROWS} strongest edges, in the model's order; --json has them all.")
    rows = [[*edge, f"{score:z.2f}"] for edge, score in study.edges.items() if edge in strongest]
    print_table(["from", "to", "at", "score"], rows, left=3)
    for role in dict.fromkeys(map(study.role, study.nodes)):
        print_text(f"{role}: {' '.join(node for node in study.nodes if study.role(node) == role)}")
    print()
    print_text(
        f"On {study.faithfulness.episodes:,} fresh episodes, of the next seed, all other edges carry counterfactual "
        f"values. 0 is the counterfactual's logit difference, {baselines['corrupt']:z.2f}, and 1 the clean one, "
        f"{baselines['clean']:z.2f}."
    )
    names = {"circuit": "the circuit", "random": "a random circuit of its size", "removed": "all but the circuit"}
    assert study.circuit is not None and study.circuit.tests is not None
    tests, overlap = study.circuit.tests, study.circuit.overlap
    results = study.faithfulness, tests.kl, tests.agreement
    rows = [[name, *(interval(each.select(circuit=key), "z.3f") for each in results)] for key, name in names.items()]
    rows.append(["none", "0", *(f"{each.baselines['empty']:z.3f}" for each in results[1:])])
    print_table(["edges kept", "faithfulness [95% interval]", "KL from the model", "gives the model's answer"], rows)
    low, middle, high = tests.spread.values.tolist()
    print_text(
        f"On single episodes the median faithfulness is {middle:z.2f}, and eight in ten lie from {low:z.2f} to "
        f"{high:z.2f}. {tests.verdict}"
    )
    if overlap and study.circuit.stable is not None:
        print_text(
            f"Of the edges that either finds, two seeds share {overlap['seeds']:.0%} and two halves of the episodes "
            f"{overlap['halves']:.0%}. All four searches find {int(study.circuit.stable.sum()):,} of these {size:,}."
        )
