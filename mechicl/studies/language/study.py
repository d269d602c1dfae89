"""Patching, attention, attribution and a circuit, for a language model and a task."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import probes
from mechicl.errors import MechiclError
from mechicl.studies.language.result import TaskCircuit, TaskStudy

_BY_LAYER = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")


def patch_task(
    model: Any,
    task: probes.Task,
    site: str,
    positions: list[str] | None,
    direction: str,
    normalize: bool,
    **options: Any,
) -> TaskStudy:
    """Heads and neurons are patched at the last token, unless the ``positions`` are others or ``["all"]``."""
    if positions is None and site not in _BY_LAYER and not options["by_position"]:
        positions = ["last token"]
    if positions == ["all"]:
        positions = None
    patch = partial(probes.patch_activations, model, task, site, positions=positions, direction=direction, **options)
    remarks = []
    try:
        result = patch(normalize=normalize)
    except probes.NoGap:
        result = patch(normalize=False)
        remarks.append(
            "The model does not clearly tell these prompts from their counterfactuals, so the values are raw. Try "
            "more --episodes, or another --counterfactual."
        )
    source, base = ("clean", "counterfactual") if direction == "denoise" else ("counterfactual", "clean")
    where = f", at the {' and the '.join(positions)}" if positions else ""
    caption = f"Each row puts one {source} activation into the {base} run{where}. "
    if "unpatched" in result.baselines:
        caption += f"A value of {result.baselines['unpatched']:z.2f} means that nothing changes."
    else:
        caption += f"0 means that nothing changes, and 1 that it alone gives the {source} result."
    ends = (
        f"Over whole answers, {options['metric']} is {result.baselines['clean']:z.2f} on the prompts and "
        f"{result.baselines['corrupt']:z.2f} on their counterfactuals."
    )
    return TaskStudy(result, caption, [ends, *remarks])


def attention_by_role(model: Any, task: probes.Task) -> TaskStudy:
    roles = [role for role in task.roles if role != "last token"]
    if not roles:
        raise MechiclError("These prompts have one token each, so there is nothing to attend to: give longer ones.")
    scores = [probes.attention_scores(model, task, role).select(measure="score") for role in roles]
    result = replace(
        scores[0],
        quantity="attention score",
        axes={"role": roles} | scores[0].axes,
        values=torch.stack([each.values for each in scores]),
        low=torch.stack([each.low for each in scores]),
        high=torch.stack([each.high for each in scores]),
    )
    caption = "Attention from the last token to each role: 0 if it is spread evenly, and 1 if all goes to that role."
    remark = f"Many heads rest on a prompt's first token, whatever it is. Here that counts for the role {roles[0]!r}."
    return TaskStudy(result, caption, [remark], within="role")


def attribute_task(model: Any, task: probes.Task, by: str) -> TaskStudy:
    metric = "logit_diff" if task.wrong else "log_prob"
    if by == "lens":
        return TaskStudy(probes.logit_lens(model, task, metric=metric), "The logit lens, over whole answers.")
    if by == "token":
        result = probes.attribute_tokens(model, task, metric=metric)
        caption = "Integrated gradients from zero embeddings, over whole answers, summed within each role."
        remarks = []
    else:
        result = probes.attribute_logits(model, task.first_tokens(), by)
        token = "the first token at which the two answers differ" if task.wrong else "the answer's first token"
        caption = f"What each part writes straight to the logits, for {token}."
        remarks = ["Only one token's logit is a sum of such parts. --by lens and --by token score whole answers."]
    total = f"The parts sum to {result.values.sum():.4f}, and the model's total is {result.baselines['total']:.4f}."
    return TaskStudy(result, caption, [total, *remarks])


def circuit_of_task(model: Any, task: probes.Task, size: int, by_role: bool, seed: int, **options: Any) -> TaskCircuit:
    graph = None if by_role else probes.Graph.whole(model)
    ranking = probes.rank_edges(model, task, graph, generator=torch.Generator().manual_seed(seed), **options)
    with warnings.catch_warnings():
        # The study prints the verdict that the warning would repeat.
        warnings.filterwarnings("ignore", "On .* the circuit has")
        return TaskCircuit(ranking.circuit(size), ranking.curve)
