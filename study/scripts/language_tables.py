"""The tables of docs/language-models.md and docs/finding-circuits.md. Run it to draw their figures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.circuits import SIZES
from benchmarks.tasks import TASKS
from mechicl.studies.copying.plots import plot_forecasts
from mechicl.studies.copying.study import BANDS
from mechicl.studies.copying.tables import SCORINGS, cell, entry, loss
from mechicl.studies.shared.intervals import Estimate
from probes import save_figure
from study.scripts.results import ROOT, Rows, read_result

MODELS = {"Pythia-31m": "pythia-31m", "Pythia-70m": "pythia-70m", "GPT-2": "gpt2", "SmolLM2-135M": "smollm2"}
_RAREST = "rarest tenth"


def _studies() -> dict[str, Any]:
    return {title: read_result(f"copying-{name}") for title, name in MODELS.items()}


def _by_model(rows: dict[str, Any]) -> Rows:
    """A row for each function of a study."""
    return [["", *MODELS], *([name, *map(find, _studies().values())] for name, find in rows.items())]


def copying_scorings() -> Rows:
    rows: dict[str, Any] = {"tokens × prompts": lambda s: f"{s['tokens']} × {s['prompts']}"}
    rows |= {title: lambda s, key=key: cell(s["bands"]["all"][key]) for key, title in SCORINGS.items()}
    return _by_model(rows | {f"full output, {b}": lambda s, b=b: cell(s["bands"][b]["full"]) for b in BANDS})


def copying_heads() -> Rows:
    rows: dict[str, Any] = {
        "induction heads": lambda e: f"{len(e['heads'])}: {' '.join(e['heads'][:3])} ...",
        "two-choice, intact": lambda e: f"{e['ablation']['baselines']['intact']:.2f}",
        "with them ablated": lambda e: cell(entry(e["ablation"], "ranked")),
        "with as many random heads ablated": lambda e: cell(entry(e["ablation"], "random")),
    }
    for source in _studies()["GPT-2"]["explanation"]["sources"]["axes"]["source"]:
        rows[f"logits copied from the {source}"] = lambda e, s=source: cell(
            entry(e["sources"], e["reference"], s), "z.1f"
        )
    return _by_model({name: lambda s, find=find: find(s["explanation"]) for name, find in rows.items()})


def copying_shortfall() -> Rows:
    factors = _studies()["GPT-2"]["explanation"]["shortfall"]["axes"]["factor"]
    return _by_model({name: lambda s, f=name: loss(s["explanation"]["shortfall"], _RAREST, f) for name in factors})


def copying_forecasts() -> Rows:
    names = _studies()["GPT-2"]["correlations"]
    rows: dict[str, Any] = {name: lambda s, name=name: cell(s["correlations"].get(name)) for name in names}
    rows["best possible"] = lambda s: f"{s['reliability'] ** 0.5:.2f}"
    return _by_model(rows | {"the forecast's mean error": lambda s: cell(s["error"])})


def copying_repairs() -> Rows:
    rows: dict[str, Any] = {"tokens repaired": lambda s: f"{s['repair']['tokens']:,} of {s['candidates']:,}"}
    for name in _studies()["GPT-2"]["repair"]["rows"]:
        title = "their accuracy" if name == "none" else f"with {name}"
        rows[title] = lambda s, name=name: cell(s["repair"]["rows"][name]["repaired"])
    rows["other tokens' accuracy, before and after"] = lambda s: " → ".join(
        f"{s['repair']['rows'][name]['others']['value']:.2f}" for name in ("none", "new output weights")
    )
    rows["loss on text, in nats"] = lambda s: f"{s['repair']['loss']:.2f}"
    rows["loss added"] = lambda s: cell(s["repair"]["rows"]["new output weights"]["loss added"], "z.3f")
    return _by_model(rows)


def repeated_text() -> Rows:
    found = read_result("repeated-text")
    losses = {group: entry(found["ablation"], group) for group in ("ranked", "random")}
    ranked, random = (f"{Estimate(-each['value'], -each['high'], -each['low'])}" for each in losses.values())
    return [
        ["measure", "result"],
        *([f"best heads by {method}", " ".join(heads)] for method, heads in found["best"].items()),
        ["loss on the second half", f"{-found['ablation']['baselines']['intact']:.2f}"],
        ["without the five best by attention", ranked],
        ["without five random heads", random],
    ]


def circuit_curves(task: str) -> Rows:
    found = read_result(f"circuits-{task}")
    rows = [[task.replace("-", " "), *(f"{size:,} edges" for size in SIZES), "CMD"]]
    for name, curve in found["methods"].items():
        places = map(found["sizes"].index, SIZES)
        cells = (f"{Estimate(*curve['kl_left'][at]):.1%}; {curve['faithfulness'][at][0]:z.2f}" for at in places)
        rows.append([f"`{name}`" if "_" in name else name, *cells, f"{curve['cmd']:.3f}"])
    return rows


def circuit_objectives() -> Rows:
    rows = [["search", "edges", "faithfulness", "KL left", "gives the model's answer", "warns"]]
    for title, name in {'`objective="metric"`': "metric", "the default, `both`": "default"}.items():
        found = read_result(f"circuits-find-{name}")
        tests = found["circuit"]["tests"]
        left = entry(tests["kl"], "circuit")["value"] / tests["kl"]["baselines"]["empty"]
        kept, same = (cell(entry(tests[key], "circuit")) for key in ("faithfulness", "agreement"))
        warned = "yes" if found["warnings"] else "no"
        rows.append([title, str(found["circuit"]["size"]), kept, f"{left:.0%}", same, warned])
    return rows


def circuit_overlaps() -> Rows:
    found = read_result("circuits-stability")["overlap"]
    header = ["between", *(f"{size:,} edges" for size in SIZES)]
    return [header, *([name, *(f"{each[name]:.2f}" for each in found)] for name in found[0])]


def planted_circuits() -> Rows:
    found = read_result("planted-circuits")["circuits"]

    def scores(seeds: list[list[float]]) -> str:
        return " / ".join(
            f"{np.mean(x):.2f}" + f" [{min(x):.2f}, {max(x):.2f}]" * (min(x) < max(x)) for x in zip(*seeds, strict=True)
        )

    return [["planted", *found["one path"]], *([kind, *map(scores, row.values())] for kind, row in found.items())]


def _plot_curves() -> Figure:
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    titles = {"kl_left": "share of the KL left", "faithfulness": "faithfulness"}
    for column, task in zip(figure.subplots(2, len(TASKS), sharex=True, sharey="row").T, TASKS, strict=True):
        found = read_result(f"circuits-{task}")
        for ax, (key, title) in zip(column, titles.items(), strict=True):
            for name, curve in found["methods"].items():
                value, low, high = zip(*curve[key], strict=True)
                ax.plot(found["sizes"], value, marker="o", markersize=3, label=name)
                ax.fill_between(found["sizes"], low, high, alpha=0.2)
            ax.set(xscale="log", ylabel=title)
        column[0].set(title=task.replace("-", " "), yscale="log", ylim=(1e-3, 2))
        column[1].set(xlabel="edges")
    for ax in figure.axes:
        ax.label_outer()
    figure.axes[0].legend(frameon=False)
    return figure


if __name__ == "__main__":
    save_figure(plot_forecasts(_studies()), ROOT / "docs" / "figures" / "copying.png")
    save_figure(_plot_curves(), ROOT / "docs" / "figures" / "circuits-gpt2.png")
