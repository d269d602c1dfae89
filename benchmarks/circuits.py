"""Faithfulness against size in GPT-2 small, for ``rank_edges``, EAP and EAP-IG, on one of `benchmarks.tasks`.

Circuits are found on the prompts of one seed, and measured on those of the next. On a CPU, times are CPU times.
"""

import argparse
import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import probes
from benchmarks.ioi import GPT2, Prompts, whole_graph
from benchmarks.tasks import TASKS
from benchmarks.timing import machine, now, peak_gigabytes
from probes.circuits.edge_patching import EdgePatcher
from probes.circuits.resampling import agreement
from probes.circuits.scrutiny import profile, shares
from probes.core.contrast import Contrast

SIZES = (88, 330, 1055)
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@probes.exact
def curves(model: Any, fresh: Prompts, rankings: dict[str, Any]) -> dict[str, Any]:
    """Both measures from one run of each circuit. MIB's CMD is the area under |1 - faithfulness|.

    Sizes within 2% of one of ``SIZES`` are measured there, and all edges give 1 by definition.
    """
    graph = whole_graph(model, fresh)
    total = int(graph.exists.sum())
    mib = [
        next((s for s in SIZES if abs(s / (share * total) - 1) < 0.02), round(share * total)) for share in MIB_SHARES
    ]
    sizes = sorted({*SIZES, *mib[:-1]})
    patcher = EdgePatcher(Contrast(model, *fresh[:2], fresh.mask, "logit_diff", fresh.answers), graph, "auto", None)
    values = profile(patcher, {(name, size): each.strongest(size) for name, each in rankings.items() for size in sizes})
    report: dict[str, Any] = {"edges": total, "sizes": sizes, "empty_kl": float(values[1, 0].mean()), "methods": {}}
    for name, rows in zip(rankings, values[:, 2:].split(len(sizes), dim=1), strict=True):
        metric, kl = (shares(each, "", {"size": sizes}) for each in torch.cat([values[:, :2], rows], dim=1)[:2])
        misses = [abs(1 - float(metric.select(size=size).values)) for size in mib[:-1]]
        report["methods"][name] = {
            "faithfulness": torch.stack([metric.values, metric.low, metric.high], 1)
            .double()
            .round(decimals=4)
            .tolist(),
            "kl_left": (1 - torch.stack([kl.values, kl.high, kl.low], 1)).double().round(decimals=4).tolist(),
            "cmd": float(np.sum(np.diff(MIB_SHARES) * np.convolve([*misses, 0], [0.5, 0.5], "valid"))),
        }
    return report


def described(model: Any, fresh: Prompts, circuit: probes.Circuit) -> dict[str, Any]:
    tests = probes.check_circuit(model, *fresh[:3], circuit, attention_mask=fresh.mask)
    edges = circuit.graph.edges(circuit.graph.connected(circuit.mask))
    sources = dict.fromkeys(edge.source for edge in edges)
    direct = [edge.source for edge in edges if edge.destination == "logits"]
    return {"size": circuit.size, "sources": list(sources), "to_logits": direct, "tests": tests.to_dict()}


def earlier(out: Path | None, report: dict[str, Any]) -> dict[str, Any]:
    """The other methods' results in ``out``, if they are for the same prompts and sizes."""
    stored = json.loads(out.read_text()) if out and out.exists() else {}
    if any(stored.get(key) != report[key] for key in ("task", "prompts", "fresh", "seed", "sizes")):
        return {}
    return {name: each for name, each in stored["methods"].items() if name not in report["methods"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(TASKS), default="indirect-object")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompts", type=int, default=96, help="to search on")
    parser.add_argument("--fresh", type=int, default=64, help="prompts to measure on")
    parser.add_argument("--updates", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stability", action="store_true", help="also rank with another seed, and on each half")
    help = "do not run EAP and EAP-IG; if --out has their results for the same prompts, those stay"
    parser.add_argument("--alone", action="store_true", help=help)
    parser.add_argument("--mib", type=Path, metavar="FILE", help="also measure this ranking, in MIB's format")
    parser.add_argument(
        "--find", metavar="OBJECTIVE", help="instead, run find_circuit with keep=0.8; 'default' is its own"
    )
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()
    device = torch.device(args.device)
    cpu_time = device.type == "cpu"
    model = probes.load_model(GPT2, device=device)
    found_on, fresh = (TASKS[args.task](model, n, args.seed + at) for at, n in enumerate((args.prompts, args.fresh)))
    task = (model, *found_on[:3], whole_graph(model, found_on))
    options: dict[str, Any] = {"attention_mask": found_on.mask}
    report: dict[str, Any] = {"format": 1, "machine": machine(device)} | {
        k: v for k, v in vars(args).items() if k not in ("out", "mib")
    }
    began = now(device, cpu_time)
    if args.find:
        with warnings.catch_warnings(record=True, action="always") as caught:
            objective = None if args.find == "default" else args.find
            circuit = probes.find_circuit(*task, keep=0.8, objective=objective, **options)
        report |= {
            "seconds": round(now(device, cpu_time) - began),
            "warnings": [str(each.message) for each in caught or []],
        }
    else:
        ranking = probes.rank_edges(*task, updates=args.updates, stability=args.stability, **options)
        report |= {"seconds": round(now(device, cpu_time) - began), "GB": round(peak_gigabytes(device), 2)}
        rankings: dict[str, Any] = {"rank_edges": ranking}
        circuit = replace(ranking, examine=None).circuit(SIZES[1])
        for name, steps in ({} if args.alone else {"EAP": 0, "EAP-IG": 5}).items():
            scores = probes.attribute_edges(*task, steps=steps, **options)
            rankings[name] = probes.Circuit(ranking.graph, ranking.graph.exists, scores)
        if args.mib:
            rankings["MIB's EAP-IG"] = probes.load(args.mib)
        report |= curves(model, fresh, rankings)
        report["methods"] |= earlier(args.out, report)
        if args.stability:
            places = ranking.places, *ranking.repeated
            report["overlap"] = [agreement(*(each < size for each in places))[1] for size in SIZES]
    text = json.dumps(report | {"circuit": described(model, fresh, circuit)})
    args.out.write_text(text + "\n") if args.out else print(text)


if __name__ == "__main__":
    main()
