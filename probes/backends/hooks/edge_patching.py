"""Patching edges and paths through the model's own hooks.

The model keeps its own attention, positions and MLPs. Only a head's projection of its input is computed here, and then
written to its q, k or v. Where heads share their keys and values, the batch is repeated once for each head of a group,
and each head's output is taken from the copy that had its own. Where one norm covers all heads' queries or keys, a head
gets what it would have if they all had its input.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from probes.backends.edge_sums import EdgeSums, Wiring
from probes.backends.hooks.forward import trace_run
from probes.backends.hooks.normed_sums import NormedSums
from probes.backends.paired_runs import End, Measure, PairedRuns, Receivers, Stream, take
from probes.core.checks import Model, Unsupported, holds, largest
from probes.core.contrast import Sides
from probes.core.layers import weight_and_bias
from probes.core.metrics import Metric
from probes.core.model_facts import key_value_heads, refusal
from probes.core.modes import full_precision
from probes.core.prompts import Prompts
from probes.core.readers import Reader, readers
from probes.core.running import Edit, run
from probes.core.sites import SITES
from probes.core.structure import is_altered, without_hooks
from probes.core.sublayers import AfterSublayer
from probes.core.weights import for_each_head

_NEED = "Paths and edges need a stream that is the sum of the heads' and MLPs' outputs, each read through a norm"

_Read = Callable[[Reader, Stream], tuple[list[int], Tensor]]
"""From a reader and the stream there, to the inputs that get other values, and those: [position, input, episode, d]."""
_Wrote = Callable[[Reader, list[int], Tensor], Tensor]
"""From a reader, those inputs and its ``z`` or its MLP's output, to what the run goes on with."""


class RunsThroughHooks(PairedRuns):
    def __init__(self, model: Model, sides: Sides) -> None:
        self.model = model
        self.tokens = sides.base
        self.at = sides.at
        self.readers = readers(model)
        self.W_O, self.b_O = map(list, zip(*(weight_and_bias(block.attn, "O") for block in model.blocks), strict=True))
        self.after = [AfterSublayer.of(model, layer, "attention") for layer in range(len(self.W_O))]
        self.base_end, self.base = trace_run(model, sides.base, sides.base_at)
        self.source_end, self.source = trace_run(model, sides.source, sides.source_at)
        for layer, (old, new) in enumerate(zip(self.base, self.source, strict=True)):
            self.base[layer], self.source[layer] = sides.lined_up(old, new)
        self.base_moved = sides.base_moves and sides.partners is not None
        if any(sites["z"].shape[2:] != W_O.shape[:2] for sites, W_O in zip(self.base, self.W_O, strict=True)):
            raise refusal(model, _NEED)
        if any(sites.get("mlp_out", sites["resid_pre"]).shape != sites["resid_pre"].shape for sites in self.base):
            raise refusal(model, "Paths and edges need each MLP to be one module, with an output for each position")
        self.metric, other = sides.metrics(lambda: self.base_end, lambda: self.source_end)
        self.base_value = self.metric(self.base_end)
        self.source_value = other(self.source_end)

    def logits(self, end: End) -> Float[Tensor, "row output"]:
        return end

    def measure(self, end: End) -> Float[Tensor, " episode"]:
        return self.metric(end)

    def change(
        self, reader: Reader, output: Tensor | None = None, heads: list[int] | None = None
    ) -> Float[Tensor, "position episode source d_model"]:
        """Behind a norm, a head's change is what the norm makes of it while the other heads stay as they are."""
        changes = super().change(reader, output, heads)
        if reader.kind == "mlp":
            return changes
        after = self.after[reader.layer]
        if after.norm.kind is None:
            return after.linear(changes)
        base = self._attention_output(reader.layer)[:, :, None]
        return after(base + changes) - after(base)

    def removal(self, reader: Reader) -> Float[Tensor, "position episode source d_model"]:
        if reader.kind == "mlp" or (after := self.after[reader.layer]).norm.kind is None:
            return self.change(reader)
        changes = super().change(reader)
        source = self._attention_output(reader.layer)[:, :, None] + changes.sum(dim=2, keepdim=True)
        return after(source) - after(source - changes)

    def _attention_output(self, layer: int) -> Stream:
        """The base's, before any norm."""
        return self.base[layer]["z"].flatten(2) @ self.W_O[layer].flatten(0, 1) + self.b_O[layer]

    def patch_edges(self, wiring: Wiring) -> End:
        normed = sum(after.norm.kind is not None for after in self.after)
        sums = NormedSums(wiring, self.embedding_change, normed) if normed else EdgeSums(wiring, self.embedding_change)

        def wrote(reader: Reader, inputs: list[int], output: Tensor) -> Tensor:
            """A change goes to the edges' sums alone, so the model's own stream stays the base's."""
            if reader.kind == "mlp":
                if inputs:
                    sums.write(list(reader.outputs), self.change(reader, output))
                return self.base[reader.layer]["mlp_out"]
            if heads := self.heads_of(inputs):
                sources = [reader.outputs[head] for head in heads]
                z = take(output, 2, heads)
                after = self.after[reader.layer]
                if isinstance(sums, NormedSums) and after.norm.kind:
                    changes = PairedRuns.change(self, reader, z, heads)
                    sums.write_heads(sources, changes, self._attention_output(reader.layer), after)
                else:
                    sums.write(sources, self.change(reader, z, heads))
            return self.base[reader.layer]["z"]

        start = self.base[0]["resid_pre"] if self.base_moved else None
        return _Rerun(self, lambda reader, _: sums.read(reader, self.stream_at(reader)), wrote)(start)

    def patch_path(self, change: Stream, receivers: Receivers, answering: Bool[Tensor, "whole episode"] | None) -> End:
        def read(reader: Reader, stream: Stream) -> tuple[list[int], Tensor]:
            inputs = receivers.get(reader, [])
            return inputs, (stream + change)[:, None].expand(-1, len(inputs), -1, -1)

        shared = any(max(inputs) >= len(self.W_O[0]) for inputs in receivers.values())
        return _Rerun(self, read, partial(self.restore, answering=answering), shared)()

    def gradients(self, share: float, measure: Measure) -> Iterator[Float[Tensor, "position episode input d_model"]]:
        taps = []

        def read(reader: Reader, stream: Stream) -> tuple[list[int], Tensor]:
            taps.append(stream[:, None].expand(-1, len(reader.inputs), -1, -1))
            return list(range(len(reader.inputs))), taps[-1]

        start = self.base[0]["resid_pre"].lerp(self.source[0]["resid_pre"], share)
        with torch.enable_grad():
            end = _Rerun(self, read, lambda reader, inputs, output: output)(start.requires_grad_())
            found = torch.autograd.grad(measure(end).sum(), taps)
        return (gradient.transpose(1, 2) for gradient in found)


@full_precision()
def require_additive_stream(model: Model, prompts: Prompts) -> None:
    """With every edge carrying its change, one episode must turn into its twin."""
    source, base = prompts.specimen().split(1)
    if source.equal(base):
        # Twins that are alike would pass on any model.
        base = source.flip(1) if source.shape[1] % 2 else source.roll(1, dims=1)
    unused = Metric("log_prob", torch.zeros_like(base[:, :1]))
    # A hook may fit only the whole batch, and `checked_runs` tries it there.
    with without_hooks(model):
        _require_twins_meet(RunsThroughHooks(model, Sides(base, source, unused, unused, True)))


def checked_runs(model: Model, sides: Sides) -> RunsThroughHooks:
    """A hook or an adapter may act on some prompts alone, so a model that has one is checked on every batch."""
    runs = RunsThroughHooks(model, sides)
    if is_altered(model) and (sides.partners is None or sides.base_moves):
        with torch.no_grad(), full_precision():
            _require_twins_meet(runs)
    return runs


def _require_twins_meet(runs: RunsThroughHooks) -> None:
    change = runs.embedding_change
    shape = runs.readers[-1].sources, runs.readers[-1].inputs.stop
    everything = Wiring(change.new_ones(*shape, 1), np.ones(shape, dtype=bool), change.new_ones(1, len(change)))
    try:
        logits = runs.patch_edges(everything), runs.source_end, runs.base_end
    except Unsupported as need:
        raise refusal(runs.model, str(need)) from None
    found, wanted, start = (x.log_softmax(dim=1) for x in logits)
    tolerance = 1e-2 * largest(wanted - start) + 1e-5 * largest(runs.base_end)
    if not holds((found == wanted) | ((found - wanted).abs() <= tolerance)):
        raise refusal(runs.model, _NEED)


class _Rerun:
    """One pass over the base's tokens. ``shared`` says whether any key or value may get another input."""

    def __init__(self, runs: RunsThroughHooks, read: _Read, wrote: _Wrote, shared: bool = True) -> None:
        self.model = runs.model
        self.tokens = runs.tokens
        self.at = runs.at
        self.readers = runs.readers
        self.read = read
        self.wrote = wrote
        self.heads = runs.model.cfg.n_heads
        self.copies = self.heads // key_value_heads(self.model) if shared else 1

    def __call__(self, start: Stream | None = None) -> Float[Tensor, "row output"]:
        edits: list[Edit] = [] if start is None else [(SITES["resid_pre"].hook_name(0), lambda _: self._put(start))]
        # A backward hook must lie after what writes to its point, and before what reads from it.
        reads: list[Edit] = [(SITES["resid_post"].hook_name(self.model.cfg.n_layers - 1), self._leave)]
        with ExitStack() as stack:
            for reader in self.readers[:-1]:
                name = {site: place.hook_name(reader.layer) for site, place in SITES.items()}
                if reader.kind == "attention":
                    reads += [(name["resid_pre"], partial(self._enter, reader)), (name["attn_out"], self._advance)]
                    edits += [self._projection(reader, part) for part in "qkv"]
                    edits.append((name["z"], partial(self._attended, reader)))
                else:
                    mlp = self.model.blocks[reader.layer].mlp
                    stack.enter_context(mlp.register_forward_pre_hook(partial(self._enter_mlp, reader)))
                    edits.append((name["mlp_out"], partial(self._computed, reader)))
            at = None if self.at is None else self.at.repeat(self.copies, 1)
            logits = run(self.model, self.tokens.repeat(self.copies, 1), edits, late_edits=reads, at=at)
        return logits[: len(logits) // self.copies]

    def _get(self, activation: Tensor) -> Tensor:
        return activation[: len(self.tokens)].transpose(0, 1)

    def _put(self, x: Tensor) -> Tensor:
        return torch.cat([x.transpose(0, 1)] * self.copies)

    def _normed(self, reader: Reader, values: Tensor) -> Float[Tensor, "input episode position d_model"]:
        """A parallel block may have one norm for both its branches."""
        block = self.model.blocks[reader.layer]
        norm = (getattr(block, "ln2", None) if reader.kind == "mlp" else None) or getattr(block, "ln1", None)
        rows = rearrange(values, "position input episode d -> (input episode) position d")
        return (rows if norm is None else norm(rows)).unflatten(0, values.shape[1:3])

    def _enter(self, reader: Reader, stream: Tensor) -> None:
        self.streams = {"resid_pre": self._get(stream)}
        self.inputs, values = self.read(reader, self.streams[reader.stream])
        self.normed = self._normed(reader, values) if self.inputs else values

    def _projection(self, reader: Reader, part: str) -> Edit:
        name = SITES[part].hook_name(reader.layer)
        norm = getattr(self.model.blocks[reader.layer].attn, f"{part}_norm", None)
        gain = getattr(norm, "weight", None)
        if gain is None or gain.shape[-1] <= self.model.cfg.d_head:
            return name, partial(self._project, reader, part, None)

        def by_head(flat: Tensor) -> Tensor | None:
            projected = self._project(reader, part, norm, flat.unflatten(2, (-1, self.model.cfg.d_head)))
            return None if projected is None else projected.flatten(2)

        return f"{name}_normed", by_head

    def _project(
        self, reader: Reader, part: str, norm: Callable[[Tensor], Tensor] | None, activation: Tensor
    ) -> Tensor | None:
        """``norm`` is one over all heads at once."""
        own = [at for at, index in enumerate(self.inputs) if index // self.heads == "qkv".index(part)]
        if not own:
            return None
        if (
            activation.ndim != 4
            or self.heads % activation.shape[2]
            or (part == "q" and activation.shape[2] < self.heads)
        ):
            raise Unsupported(f"Paths and edges need one {part} for each head or group of heads")
        heads = [self.inputs[at] % self.heads for at in own]
        block = self.model.blocks[reader.layer]
        heard = self.normed[own[0] : own[-1] + 1]
        sharing = self.heads // activation.shape[2]
        at = torch.tensor(heads, device=activation.device)
        if norm is None:
            weight, bias = (take(x, 0, heads) for x in for_each_head(block, part.upper()))
            fresh = einsum(heard, weight, "head n p m, head m d -> head n p d") + bias[:, None, None]
        else:
            weight, bias = weight_and_bias(block.attn, part.upper())
            every = einsum(heard, weight, "head n p m, all m d -> head n p all d") + bias
            fresh = norm(every.flatten(3).flatten(0, 1)).view_as(every)[range(len(heads)), :, :, at // sharing]
        copies = activation.unflatten(0, (self.copies, -1)).clone()
        copies[at % self.copies, :, :, at // sharing] = fresh
        return copies.flatten(0, 1)

    def _attended(self, reader: Reader, z: Tensor) -> Tensor:
        grouped = rearrange(z, "(copy n) p (group own) d -> p n group d copy own", copy=self.copies, own=self.copies)
        z = rearrange(grouped.diagonal(dim1=-2, dim2=-1), "p n group d own -> p n (group own) d")
        return self._put(self.wrote(reader, self.inputs, z))

    def _advance(self, attended: Tensor) -> None:
        self.streams["resid_mid"] = self.streams["resid_pre"] + self._get(attended)

    def _enter_mlp(self, reader: Reader, module: object, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The MLP runs on one copy of the batch, and `_computed` repeats its output."""
        self.mlp_inputs, values = self.read(reader, self.streams[reader.stream])
        normed = self._normed(reader, values)[0] if self.mlp_inputs else arguments[0][: len(self.tokens)]
        return normed.contiguous(), *arguments[1:]

    def _computed(self, reader: Reader, output: Tensor) -> Tensor:
        if not hasattr(self, "mlp_inputs"):
            raise Unsupported("Paths and edges need each MLP to be one module")
        return self._put(self.wrote(reader, self.mlp_inputs, self._get(output)))

    def _leave(self, stream: Tensor) -> Tensor | None:
        inputs, values = self.read(self.readers[-1], self._get(stream))
        return self._put(values[:, 0]) if inputs else None
