"""Reading what was saved. The files are JSON, so opening one runs no code."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probes.circuits import mib
from probes.circuits.circuit import Circuit
from probes.circuits.graph import Edge, Graph
from probes.circuits.ranking import EdgeRanking
from probes.circuits.scrutiny import CircuitTests
from probes.core.checks import ProbeError
from probes.core.result import Result
from probes.core.saving import FORMAT
from probes.tasks.function_vectors import FunctionVector

_MOST_BYTES = 10**9

Stored = dict[str, Any]


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what a ``save`` method wrote, or a circuit in the JSON of EAP-IG and MIB. Its tensors are on the CPU.

    Args:
        path: A JSON file of up to 1 GB.

    Returns:
        A `Result`, a `Circuit`, an `EdgeRanking` or a `FunctionVector`.

    Examples:
        >>> probes.logit_lens(model, pairs).save("lens.json")
        >>> probes.load("lens.json").axes
        {'layers run': [0, 1, 2]}
    """
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is over the limit of 1 GB")
        return _decoded(json.loads(path.read_bytes()))
    except OSError as error:
        raise ProbeError(f"Cannot read {path} ({error.strerror}): check the path.") from error
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ProbeError(
            f"Cannot load {path} ({cause}): give the JSON that a save method wrote, or a circuit in MIB's JSON."
        ) from error


def _decoded(stored: Stored) -> Any:
    if not isinstance(stored, dict):
        raise ValueError("it is no JSON object")
    if "cfg" in stored:
        graph, mask, scores = mib.decode(stored)
        return Circuit(graph, mask, Result.exact("score", graph.axes, scores))
    if stored["format"] > FORMAT:
        raise ValueError(f"its format, {stored['format']}, needs a later release of mechicl")
    # Result.to_json names no kind.
    kind = stored.get("kind", "result")
    readers: dict[str, Callable] = {"result": _result, "circuit": _circuit, "ranking": _ranking, "vector": _vector}
    origin = {name: stored[name] for name in ("model", "seed", "generator_seed") if name in stored}
    return replace(readers[kind](stored), origin=origin)


def _floats(values: Any, float64: bool = False) -> Tensor:
    """NumPy reads ``None`` as NaN."""
    return torch.from_numpy(np.array(values, dtype=np.float64 if float64 else np.float32))


def _result(stored: Stored, shape: list[int] | None = None) -> Result:
    float64 = stored.get("float64", False)
    shape = shape or [len(labels) for labels in stored["axes"].values()]
    values, low, high = (_floats(stored[name], float64).view(shape) for name in ("values", "low", "high"))
    baselines = {name: _floats(value, float64) for name, value in stored["baselines"].items()}
    each = _floats(stored["per_episode"], float64).view(-1, *shape) if "per_episode" in stored else None
    return Result(stored["quantity"], stored["axes"], values, low, high, stored["episodes"], baselines, each)


def _on_edges(graph: Graph, values: Tensor, elsewhere: float | int) -> Tensor:
    return values.new_full(graph.exists.shape, elsewhere).index_put((graph.exists,), values)


def _circuit(stored: Stored) -> Circuit:
    graph = Graph.from_dict(stored["graph"])
    listed = _result(stored["scores"], [int(graph.exists.sum())])
    values, low, high = (_on_edges(graph, part, torch.nan) for part in (listed.values, listed.low, listed.high))
    scores = replace(listed, axes=graph.axes, values=values, low=low, high=high)
    mask = graph.mask([Edge(*edge) for edge in stored["edges"]])
    stable = None if stored["stable"] is None else graph.mask([Edge(*edge) for edge in stored["stable"]])
    if tests := stored["tests"]:
        results = {name: _result(tests[name]) for name in ("faithfulness", "kl", "agreement", "spread")}
        tests = CircuitTests(**results, fresh=tests["fresh"])
    return Circuit(graph, mask, scores, tests, stable, stored["overlap"])


def _ranking(stored: Stored) -> EdgeRanking:
    graph = Graph.from_dict(stored["graph"])
    places, *repeated = (_on_edges(graph, torch.tensor(each), graph.exists.numel()) for each in stored["places"])
    return EdgeRanking(graph, places, _result(stored["curve"]), stored["held_out"], repeated, None)


def _vector(stored: Stored) -> FunctionVector:
    return FunctionVector(
        vector=_floats(stored["vector"]),
        hook=stored["hook"],
        strength=stored["strength"],
        opening=stored["opening"],
        method=stored["method"],
        heads=stored["heads"],
        effects=stored["effects"] and _result(stored["effects"]),
        sweep=_result(stored["sweep"]),
        accuracy=_result(stored["accuracy"]),
    )
