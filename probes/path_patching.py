"""Path patching (Wang et al., 2022; Goldowsky-Dill et al., 2023)."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from jaxtyping import Integer
from torch import Tensor

from probes.backends.choice import choose_backend
from probes.backends.paired_runs import Receivers
from probes.core.checks import Model, ProbeError, check_choice
from probes.core.contrast import Contrast, Sides, Sweep
from probes.core.metrics import Function
from probes.core.modes import probe
from probes.core.progress import progress
from probes.core.prompts import Batch, Mask, Positions
from probes.core.readers import readers
from probes.core.result import Result
from probes.core.sites import layer_parts, parse_components


@probe
def patch_paths(
    model: Model,
    clean_tokens: Integer[Tensor, "episode position"],
    corrupt_tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode ..."],
    receivers: str | Iterable[str] = "logits",
    into: str | None = None,
    *,
    sender_positions: Positions = None,
    receiver_positions: Positions = None,
    direction: str = "denoise",
    metric: str | Function = "logit_diff",
    at: Positions = None,
    normalize: bool = False,
    method: str = "auto",
    batch_size: int | None = None,
    attention_mask: Mask = None,
    corrupt_answers: Integer[Tensor, "episode ..."] | None = None,
    keep_episodes: bool = False,
) -> Result:
    """Path patching (Wang et al., 2022): one head's or MLP's output is patched on its direct path to some receivers
    alone.

    Everything after the receivers is computed again.

    Args:
        receivers: ``logits``, or MLPs such as ``L1MLP`` and heads such as ``L1H3``.
        into: The input of the receiving heads: ``q``, ``k`` or ``v``.
        sender_positions: Where the sender is patched, and so where the receivers read it. It is a list, in which -1 is
            the last real token, or a boolean mask, which may differ between episodes. By default, all.
        receiver_positions: Where the receivers' outputs change, given in the same way.

    Returns:
        A `Result` with the axes layer and component, which are the sender's. Its baselines are ``clean`` and
        ``corrupt``.

    Examples:
        >>> result = probes.patch_paths(model, *pairs.arguments, ["L1H0", "L1H1"], into="v")
        >>> list(result.axes)
        ['layer', 'component']
    """
    task = Contrast(
        model, clean_tokens, corrupt_tokens, attention_mask, metric, answers, corrupt_answers, direction, at=at
    )
    prompts = task.prompts
    targets = _receivers(model, receivers, into)
    parts = layer_parts(model)
    if receivers == "logits" and receiver_positions is not None:
        raise ProbeError("The logits are read at the last token, or where at= says: leave receiver_positions out.")
    sending = task.positions(sender_positions, "sender_positions")
    answering = None if receiver_positions is None else prompts.positions(receiver_positions, "receiver_positions")
    senders = max(reader.sources for reader in targets) - 1
    layers = list(range(-(-senders // len(parts))))
    backend = choose_backend(prompts, method)

    def patched(batch: Batch, sides: Sides) -> Sweep:
        runs = backend.paired_runs(sides)
        sent = sides.from_clean(batch.of(sending)).T[-runs.positions :, :, None, None]
        answered = None if answering is None else sides.from_clean(batch.of(answering)).T
        values = runs.base_value.new_full((len(layers) * len(parts), len(runs.base_value)), torch.nan)
        with progress("This batch", senders, nested=True) as advance:
            for sender in runs.readers[:-1]:
                if later := {reader: at for reader, at in targets.items() if reader.sources > sender.outputs.start}:
                    for source, change in zip(sender.outputs, (runs.change(sender) * sent).unbind(2), strict=True):
                        values[source - 1] = runs.measure(runs.patch_path(change, later, answered))
                        advance(1)
        return values.unflatten(0, (len(layers), -1)), runs.base_value, runs.source_value

    return task.average(patched, {"layer": layers, "component": parts}, normalize, batch_size, keep_episodes)


def _receivers(model: Model, receivers: str | Iterable[str], into: str | None) -> Receivers:
    components = [] if receivers == "logits" else parse_components(model, receivers)
    if any(site == "neuron" for site, _, _ in components):
        raise ProbeError("A neuron cannot receive a path: name a head like L1H3, an MLP like L1MLP, or 'logits'.")
    if any(site == "z" for site, _, _ in components):
        if into is None:
            raise ProbeError("A head receives through one of its inputs: add into='q', 'k' or 'v'.")
        check_choice("head input", into, ("q", "k", "v"))
    elif into is not None:
        raise ProbeError(f"Only heads have a {into!r} input: leave into out, or name receiving heads.")
    *inner, logits = readers(model)
    if receivers == "logits":
        return {logits: [0]}
    by_place = {reader[:2]: reader for reader in inner}
    found = defaultdict(set)
    for _, layer, head in components:
        index = 0 if head is None else "qkv".index(str(into)) * model.cfg.n_heads + head
        found[by_place["mlp" if head is None else "attention", layer]].add(index)
    if max((reader.sources for reader in found), default=1) == 1:
        raise ProbeError("No head or MLP comes before these receivers: name one of layer 1 or later.")
    return {reader: sorted(inputs) for reader, inputs in found.items()}
