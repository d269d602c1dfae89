"""Path patching."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import product

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from probes.checks import Model, ProbeError, check_choice, checked_tokens
from probes.fast.edge_patcher import mlp_output
from probes.fast.engine import Engine, Stream, Trace
from probes.metrics import Metric
from probes.modes import probe
from probes.moments import Patched
from probes.patching import DIRECTIONS
from probes.result import Result
from probes.running import batches, progress
from probes.sites import layer_parts, parse_components


@probe
def patch_paths(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode *answer"],
    receivers: str | Iterable[str] = "logits",
    into: str | None = None,
    *,
    direction: str = "denoise",
    metric: str = "logit_diff",
    normalize: bool = False,
    batch_size: int | None = None,
) -> Result:
    """The metric when one head's or MLP's output is patched on its direct path to the receivers alone.

    ``receivers`` is ``"logits"``, or heads such as ``"L1H3"`` with ``into`` one of ``q``, ``k`` and ``v``. Everything
    after the receivers is computed again. The axes are the sender's layer and component, and the other arguments are
    those of `patch_activations`.
    """
    clean = checked_tokens(model, clean_tokens)
    corrupt = checked_tokens(model, corrupt_tokens, like=clean)
    check_choice("direction", direction, DIRECTIONS)
    measure, denoise = Metric.checked(metric, model, answers, len(clean)), direction == "denoise"
    heads = _receivers(model, receivers, into)
    engine, parts = Engine(model, clean, corrupt), batches(clean, batch_size)
    layers, components = list(range(max(heads, default=engine.layers))), layer_parts(model)
    gathered = Patched(normalize, denoise)
    with progress("Patching paths", len(layers) * len(components) * len(parts)) as advance:
        for rows in parts:
            clean_run, corrupt_run = engine.trace(clean[rows], ("z",)), engine.trace(corrupt[rows], ("z",))
            base, source = (corrupt_run, clean_run) if denoise else (clean_run, corrupt_run)
            bound, ends = engine.against(measure[rows], clean_run), []
            for layer, sender in product(layers, range(len(components))):
                change = _change(engine, base, source, layer, sender)
                if into is None:
                    ends.append(base[-1]["resid_post"][-1] + change[-1])
                else:
                    later = {at: chosen for at, chosen in heads.items() if at > layer}
                    ends.append(_deliver(engine, base, change, later, "qkv".index(into)))
                advance(1)
            values = engine.measure(bound, torch.stack(ends)).view(len(layers), len(components), -1)
            gathered.add(values, engine.outcome(bound, base), engine.outcome(bound, source))
    return measure.bounded(gathered.result(measure.quantity, {"layer": layers, "component": components}))


def _receivers(model: Model, receivers: str | Iterable[str], into: str | None) -> dict[int, list[int]]:
    """The receiving heads of each layer, and none for the logits."""
    if receivers == "logits":
        if into is not None:
            raise ProbeError(f"The logits have no {into!r} input: leave into out, or name receiving heads.")
        return {}
    check_choice("head input", into, ("q", "k", "v"))
    heads = defaultdict(list)
    for site, layer, head in parse_components(model, receivers):
        if site != "z" or head is None:
            raise ProbeError("Only heads and the logits can receive a path: name a head like L1H3, or 'logits'.")
        heads[layer].append(head)
    if not max(heads, default=0):
        raise ProbeError("No head or MLP comes before these receivers: name a head of layer 1 or later.")
    return heads


def _change(engine: Engine, base: Trace, source: Trace, layer: int, sender: int) -> Stream:
    old, new = base[layer], source[layer]
    if sender < engine.heads:
        return (new["z"] - old["z"])[:, :, sender] @ engine.attention[layer].W_O[sender]
    return mlp_output(new) - mlp_output(old)


def _deliver(
    engine: Engine, base: Trace, change: Stream, heads: dict[int, list[int]], part: int
) -> Float[Tensor, "episode d_model"]:
    def receive(layer: int, stream: Stream, qkv: list[Tensor]) -> None:
        if layer in heads:
            changed = engine.project(layer, part, engine.norm(stream + change))
            for head in heads[layer]:
                qkv[part][:, :, head] = changed[:, :, head]

    stream = base[min(heads)]["resid_pre"]
    for layer in range(min(heads), engine.layers):
        stream = engine.block(layer, stream, partial(receive, layer, stream), layer == engine.layers - 1)["resid_post"]
    return stream[-1]
