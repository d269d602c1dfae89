"""Ablation of any set of heads, MLPs and neurons."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Integer
from torch import Generator, Tensor

from probes.checks import Model, ProbeError, check_choice, check_count, checked_indices, checked_tokens
from probes.metrics import Metric
from probes.modes import probe
from probes.moments import Mean, at_least_float32
from probes.result import Axes, Result
from probes.running import batches, last_logits, progress, record
from probes.sites import SITES, Component, parse_components

MODES = ("zero", "mean", "resample")


@probe
def ablate(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode *answer"],
    components: str | Iterable[str],
    *,
    mode: str = "mean",
    reference_tokens: Integer[Tensor, "reference position"] | None = None,
    positions: Iterable[int] | None = None,
    metric: str = "logit_diff",
    batch_size: int | None = None,
) -> Result:
    """The metric with the outputs of these components, such as ``L3H5``, ``L3MLP`` or ``L3N17``, all replaced at once.

    ``zero`` writes zeros. ``mean`` writes each position's mean over ``reference_tokens``. ``resample`` writes the
    activation from the same row of ``reference_tokens``. Without references, ``mean`` uses ``tokens``, and ``resample``
    gives each episode the activations of the one before it. The result has no axes, and the baseline ``intact``.
    """
    ablation = _Ablation(model, tokens, answers, mode, reference_tokens, positions, metric, batch_size)
    return ablation.run([[parse_components(model, components)]], {"group": ["named"]}).select(group="named")


@probe
def ablation_curve(
    model: Model,
    tokens: Integer[Tensor, "episode position"],
    answers: Integer[Tensor, "episode *answer"],
    ranked: Sequence[str],
    *,
    sizes: Iterable[int] | None = None,
    random_groups: int = 5,
    generator: Generator | None = None,
    mode: str = "mean",
    reference_tokens: Integer[Tensor, "reference position"] | None = None,
    positions: Iterable[int] | None = None,
    metric: str = "logit_diff",
    batch_size: int | None = None,
) -> Result:
    """The metric as the first ``size`` of ``ranked`` are ablated together, beside random groups of the same size.

    A random group has as many heads, MLPs and neurons as the ranked one, drawn from the whole model. Its curve is the
    mean of ``random_groups`` draws, whose interval is over episodes for those draws. The axes are group and size, and
    the other arguments are those of `ablate`.
    """
    ablation = _Ablation(model, tokens, answers, mode, reference_tokens, positions, metric, batch_size)
    check_count("random_groups", random_groups)
    order = parse_components(model, ranked)
    if len(set(order)) < len(order):
        raise ProbeError("A component is ranked twice: name each once.")
    counts = sorted(checked_indices("size", sizes, len(order) + 1))
    generator = generator or Generator().manual_seed(0)
    draws = [_random_like(model, order, generator) for _ in range(random_groups)]
    cells = [[group[:size] for group in groups] for groups in ([order], draws) for size in counts]
    return ablation.run(cells, {"group": ["ranked", "random"], "size": counts})


def _random_like(model: Model, components: list[Component], generator: Generator) -> list[Component]:
    pools = {}
    for site in sorted({component.site for component in components}):
        units = [None] if site == "mlp_out" else range(model.cfg.n_heads if site == "z" else model.cfg.d_mlp)
        pool = [Component(site, layer, unit) for layer in range(model.cfg.n_layers) for unit in units]
        order = torch.randperm(len(pool), generator=generator, device=generator.device)
        pools[site] = [pool[index] for index in order.tolist()]
    return [pools[component.site].pop() for component in components]


def _replace(mask: Tensor, stand_in: Tensor | float, activation: Tensor) -> Tensor:
    return torch.where(mask, stand_in, activation).to(activation.dtype)


class _Ablation:
    def __init__(
        self,
        model: Model,
        tokens: Tensor,
        answers: Tensor,
        mode: str,
        reference: Tensor | None,
        positions: Iterable[int] | None,
        metric: str,
        batch_size: int | None,
    ) -> None:
        self.model, self.mode, self.batch_size = model, mode, batch_size
        self.tokens = checked_tokens(model, tokens)
        self.metric = Metric.checked(metric, model, answers, len(tokens))
        self.positions = checked_indices("position", positions, tokens.shape[1])
        check_choice("mode", mode, MODES)
        if reference is None:
            if mode != "zero" and len(tokens) == 1:
                raise ProbeError(f"{mode} ablation of one episode by itself changes nothing: give reference_tokens.")
            reference = self.tokens.roll(1, dims=0)
        self.reference = checked_tokens(model, reference, like=self.tokens if mode == "resample" else None)
        if self.reference.shape[1] != tokens.shape[1]:
            raise ProbeError(f"The reference tokens must have {tokens.shape[1]} positions, as the tokens do.")

    @torch.no_grad()
    def run(self, cells: list[list[list[Component]]], axes: Axes) -> Result:
        """Each cell is the mean over its groups."""
        masks = [[self._masks(group) for group in groups] for groups in cells]
        names = {name for groups in masks for group in groups for name in group}
        stand_ins = self._means(names) if self.mode == "mean" else {}
        ablated, intact, parts = Mean(), Mean(), batches(self.tokens, self.batch_size)
        with progress("Ablating", len(cells) * len(parts)) as advance:
            for rows in parts:
                if self.mode == "resample":
                    _, stand_ins = record(self.model, self.reference[rows], names)
                logits = last_logits(self.model, self.tokens[rows])
                metric, values = self.metric[rows].against(logits), []
                for groups in masks:
                    runs = [metric(self._logits(rows, group, stand_ins) if group else logits) for group in groups]
                    values.append(torch.stack(runs).mean(dim=0))
                    advance(1)
                ablated.add(torch.stack(values).view(*map(len, axes.values()), -1))
                intact.add(metric(logits))
        return self.metric.bounded(ablated.result(self.metric.quantity, axes, intact=intact.value))

    def _logits(self, rows: slice, masks: dict[str, Tensor], stand_ins: dict[str, Tensor]) -> Float[Tensor, "n output"]:
        edits = [(name, partial(_replace, mask, stand_ins.get(name, 0.0))) for name, mask in masks.items()]
        return last_logits(self.model, self.tokens[rows], edits)

    def _masks(self, group: list[Component]) -> dict[str, Bool[Tensor, "position ..."]]:
        cfg, units = self.model.cfg, defaultdict(list)
        for site, layer, unit in group:
            units[site, layer].append(unit or 0)
        masks = {}
        for (site, layer), chosen in units.items():
            shape = (cfg.n_heads, 1) if site == "z" else (cfg.d_mlp,) if site == "neuron" else (1,)
            mask = torch.zeros(self.tokens.shape[1], *shape, dtype=torch.bool)
            mask[torch.tensor(self.positions)[:, None], chosen] = True
            masks[SITES[site].hook_name(layer)] = mask.to(self.tokens.device)
        return masks

    def _means(self, names: set[str]) -> dict[str, Tensor]:
        means: dict[str, Tensor] = {}
        for rows in batches(self.reference, self.batch_size):
            for name, activation in record(self.model, self.reference[rows], names)[1].items():
                means[name] = means.get(name, 0) + at_least_float32(activation).sum(dim=0) / len(self.reference)
        return means
