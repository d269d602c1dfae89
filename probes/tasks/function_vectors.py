"""Function vectors (Todd et al., 2024): one vector that makes a model do a task without its examples."""

import os
import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, final

import torch
from einops import einsum
from jaxtyping import Float
from torch import Generator, Tensor

from probes.backends.choice import choose_backend
from probes.core.averaging import Measured, average
from probes.core.checks import Model, ProbeError, check_choice, check_count, checked_indices, describe
from probes.core.contrast import Patches, Sides
from probes.core.layers import weight_and_bias
from probes.core.metrics import Metric
from probes.core.modes import exact
from probes.core.prompts import Batch, Prompts
from probes.core.replacing import as_units
from probes.core.result import Axes, Result
from probes.core.running import watch
from probes.core.saving import Origin, save
from probes.core.sites import SITES, Cell, head_names
from probes.directions import checked_strengths, steer
from probes.lens import logit_lens
from probes.tasks.spans import encode, opening_tokens
from probes.tasks.task import Task

_METHODS = ("heads", "mean difference")
_MOST_HELD_OUT = 128
_CONTROLS = 5


@final
@dataclass(frozen=True, eq=False)
class FunctionVector:
    """What `function_vector` returns. Give it to `generate` as ``steer``.

    Attributes:
        vector: The direction, ``[d_model]``.
        hook: Where it is added, at a prompt's last token.
        strength: The multiple of it that is added.
        opening: The text that goes before a prompt without examples. It has a BOS token or a line break, unless the
            tokenizer adds one, and then a space, if that gives the inputs fewer tokens.
        method: ``heads`` or ``mean difference``.
        heads: The heads of the largest indirect effects, in order.
        effects: Each head's indirect effect: what the answer's first token gains in log-probability on a counterfactual
            when the head's output at the last token is its mean over the task's prompts.
        sweep: The answer's log-probability by method, layer and strength, on the held-out inputs that they were chosen
            on. Each method has a random vector of its norm beside it.
        accuracy: The share of wholly right answers on other held-out inputs, with each method at its best layer and
            strength, and with the mean of five random vectors there. The baseline ``intact`` is without a vector,
            and ``with examples`` has the task's examples in its place.
        origin: The model's name and the seeds, as in a `Result`.

    Examples:
        >>> probes.function_vector(lm, task).accuracy.to_frame()  # doctest: +SKIP
    """

    vector: Float[Tensor, " d_model"] = field(repr=False)
    hook: str
    strength: float | int
    opening: str
    method: str
    heads: list[str]
    effects: Result | None = field(repr=False)
    sweep: Result = field(repr=False)
    accuracy: Result = field(repr=False)
    origin: Origin = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, which `load` reads."""
        content = {
            "hook": self.hook,
            "strength": self.strength,
            "opening": self.opening,
            "method": self.method,
            "heads": self.heads,
            "vector": self.vector.tolist(),
            "effects": self.effects and self.effects.to_dict(),
            "sweep": self.sweep.to_dict(),
            "accuracy": self.accuracy.to_dict(),
        }
        save(path, "vector", self.origin, content)


@exact
def function_vector(
    model: Model,
    task: Task,
    *,
    method: str = "best",
    heads: int = 10,
    layers: Iterable[int] | int | None = None,
    strengths: Iterable[float | int] = (1, 2, 4),
    generator: Generator | None = None,
) -> FunctionVector:
    """Finds a vector that makes the model do a task without examples, and the layer and strength to add it at.

    A few-shot task is drawn again from half of its inputs, with shuffled outputs. Of the others, up to 64 choose the
    layer and the strength, and as many test the choice, all without examples. Another task's prompts are split
    likewise, and its counterfactuals are steered.

    Args:
        task: A `Task`.
        method: ``heads`` sums the mean outputs of the heads with the largest indirect effects (Todd et al., 2024).
            ``mean difference`` is the mean stream with the examples less that without. ``best`` tries both.
        heads: How many heads to sum, if the model has so many.
        layers: The layers after which to try the vector. By default, all but the last, after which a vector
            could only shift the logits.
        strengths: The multiples of it to try.

    Returns:
        A `FunctionVector`.

    Examples:
        >>> vector = probes.function_vector(lm, probes.Task.few_shot(lm, "capitals.csv"))  # doctest: +SKIP
        >>> probes.generate(lm, ["Kenya:"], steer=vector, max_new_tokens=3)  # doctest: +SKIP
    """
    if not isinstance(task, Task):
        raise ProbeError(f"task is {describe(task)}: make one with probes.Task.few_shot.")
    check_choice("method", method, ("best", *_METHODS))
    check_count("heads", heads)
    if layers is None:
        layers = range(max(1, model.cfg.n_layers - 1))
    tried = sorted(checked_indices("layer", layers, model.cfg.n_layers))
    sizes = checked_strengths(strengths)
    methods = _METHODS if method == "best" else (method,)
    parts = _split(model, task)
    means = _means(model, parts.shown)
    vectors = {}
    effects = None
    best_heads: list[int] = []
    if "heads" in methods:
        effects = _indirect_effects(model, parts.shown.reversed(), means["z"])
        best_heads = effects.values.flatten().argsort(descending=True, stable=True)[:heads].tolist()
        W_O = torch.stack([weight_and_bias(block.attn, "O")[0] for block in model.blocks])
        outputs = einsum(means["z"], W_O, "layer head d, layer head d model -> layer head model")
        vectors["heads"] = outputs.flatten(0, 1)[best_heads].sum(dim=0).expand(model.cfg.n_layers, -1)
    if "mean difference" in methods:
        vectors["mean difference"] = (means["resid_post"] - _means(model, parts.bare)["resid_post"])[:, 0]

    steered = partial(steer, model, generator=generator)
    hook_of = SITES["resid_post"].hook_name
    sweeps = []
    for layer in tried:
        directions = {name: vectors[name][layer] for name in methods}
        sweeps.append(steered(parts.chosen_on, hook_of(layer), directions, sizes, metric="log_prob", random_controls=1))
    labels = [*methods, *(f"random {name}" for name in methods)]
    sweep = _stacked(sweeps, 1, {"vector": labels, "layer": tried, "strength": sizes})

    choices = {}
    tests = []
    for name, values in zip(methods, sweep.values, strict=False):
        layer, size = list(product(tried, sizes))[int(values.argmax())]
        choices[name] = vectors[name][layer].clone(), hook_of(layer), size
        vector, hook, _ = choices[name]
        test = steered(parts.tested_on, hook, vector, size, metric="accuracy", random_controls=_CONTROLS)
        tests.append(test.select(strength=size))
    accuracy = _stacked(tests, 0, {"method": list(methods), "vector": ["found", "random"]})
    with_examples = logit_lens(model, parts.with_examples, metric="accuracy").values[-1]
    accuracy = replace(accuracy, baselines=accuracy.baselines | {"with examples": with_examples})
    best = methods[int(sweep.values[: len(methods)].flatten(1).amax(dim=1).argmax())]
    names = [head_names(model)[index] for index in best_heads]
    return FunctionVector(*choices[best], parts.opening, best, names, effects, sweep, accuracy, {"seed": task.seed})


class _Parts(NamedTuple):
    """Prompts that show the task, the same ones where they do not, and two such sets with other inputs.

    ``with_examples`` has the inputs of ``tested_on``, in prompts that show the task.
    """

    shown: Task
    bare: Task
    chosen_on: Task
    tested_on: Task
    with_examples: Task
    opening: str = ""


def _split(model: Model, task: Task) -> _Parts:
    seed = task.seed or 0
    rng = random.Random(seed)
    if (recipe := task.recipe) is None:
        if len(task) < 4:
            raise ProbeError("A function vector is tested on prompts that are held out: give 4 or more.")
        rows = rng.sample(range(len(task)), len(task))
        shown = task[rows[::2]]
        tested = task[rows[3::4]]
        return _Parts(shown, shown.reversed(), task[rows[1::4]].reversed(), tested.reversed(), tested)
    outputs = dict(recipe.pairs)
    count = min(len(outputs) // 2, len(outputs) - recipe.shots - 2, _MOST_HELD_OUT)
    if count < 2 or not recipe.shots:
        raise ProbeError(
            f"A function vector takes examples, and inputs to hold out: give 1 or more shots, and {recipe.shots + 4} "
            "or more different inputs."
        )
    held = {word: outputs[word] for word in rng.sample(list(outputs), count)}
    seen = [pair for pair in recipe.pairs if pair[0] not in held]
    draw = partial(Task.few_shot, model, seen, recipe.shots, len(task), seed, template=recipe.template)
    bare = draw(counterfactual="zero-shot")
    opening = _opening(task.tokenizer, bare.corrupt)
    queries = [opening + query for query in bare.corrupt]
    prompts = [[("start", opening), *recipe.pieces([], word)] for word in held]
    taught = [recipe.pieces(rng.sample(seen, recipe.shots), word) for word in held]
    unseen = Task.from_text(model, prompts, taught, held.values(), space=False)
    return _Parts(
        shown=draw(),
        bare=Task.from_text(model, queries, queries, bare.right),
        chosen_on=unseen[::2],
        tested_on=unseen[1::2],
        with_examples=unseen[1::2].reversed(),
        opening=opening,
    )


def _opening(tokenizer: Any, queries: list[str]) -> str:
    """A model makes little use of a text's first token, and knows a word best as it is spelled after a space."""
    start = "" if opening_tokens(tokenizer) else tokenizer.bos_token or "\n"
    return min(start, start + " ", key=lambda opening: sum(len(encode(tokenizer, opening + each)) for each in queries))


def _means(model: Model, task: Task) -> dict[str, Float[Tensor, "layer unit width"]]:
    """Of the heads' outputs and of the stream, at the prompts' last tokens."""
    hooks = {site: list(map(SITES[site].hook_name, range(model.cfg.n_layers))) for site in ("z", "resid_post")}
    sums: dict[str, Any] = dict.fromkeys(hooks, 0)
    for batch in Prompts(model, task.tokens, task.attention_mask).batches():
        cache = watch(model, batch.tokens, [name for names in hooks.values() for name in names])[1]
        for site, names in hooks.items():
            last = [as_units(model, site, cache[name], batch.tokens.shape)[:, -1] for name in names]
            sums[site] += torch.stack(last).sum(dim=1)
    return {site: total / len(task) for site, total in sums.items()}


def _indirect_effects(model: Model, task: Task, means: Float[Tensor, "layer head d_head"]) -> Result:
    _, _, _, layout = task.laid_out(model, "log_prob", paired=False)
    first_tokens = layout.targets[torch.arange(len(task)), layout.ends, 0]
    prompts = Prompts(model, task.tokens, task.attention_mask)
    metric = Metric.checked("log_prob", model, first_tokens, len(task))
    backend = choose_backend(prompts, "auto", "z")
    axes: Axes = {"layer": list(range(model.cfg.n_layers)), "head": list(range(model.cfg.n_heads))}

    def gains(batch: Batch) -> Measured:
        cells = [Cell(layer, len(batch.columns) - 1, head) for layer, head in product(*axes.values())]
        sides = Sides(batch.tokens, batch.tokens, metric.of(batch), metric.of(batch), False)
        values, base, _ = backend.patch_cells(sides, Patches("z", cells, means=means))
        return (values - base).unflatten(0, means.shape[:2])

    return average(prompts, gains, "gain in log-probability", axes)


def _stacked(results: list[Result], dim: int, axes: Axes) -> Result:
    values, low, high = (
        torch.stack([getattr(each, part) for each in results], dim) for part in ("values", "low", "high")
    )
    return replace(results[0], axes=axes, values=values, low=low, high=high)
