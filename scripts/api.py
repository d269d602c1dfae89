"""Write docs/reference from the docstrings, a page a topic. A test checks that it is current."""

import ast
import inspect
import pkgutil
import textwrap
from pathlib import Path
from typing import Any

import griffe

import probes

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
TOPICS = {
    "Models": "mechicl load HookedModel save train_model MechiclError",
    "Episodes": "mechicl sample_episodes Episodes sample_pairs Pairs sample_donors donor_keys "
    "make_episode read_episode OwnEpisode describe_label Label",
    "Studies": "mechicl Study Table Estimate plot",
    "Accuracy and the circuit": "mechicl measure_accuracy Accuracies Accuracy head_scores head_strengths head_roles "
    "attribute_pixels study_circuit CircuitStudy top_activations TopActivations",
    "One answer and one head": "mechicl explain_episode EpisodeExplanation explain_head HeadExplanation",
    "The selection failure": "mechicl explain_failure Explanation verdict forecast_selection check_forecast "
    "ForecastCheck fit_program Program check_program ProgramCheck "
    "repair_model measure_repairs Repairs trace_training History",
    "Memory against context": "mechicl score_conflicts ConflictOutcomes study_conflict ConflictStudy",
    "Attention and weights": "probes attention_scores attribute_attention copying_scores composition_scores",
    "Patching and ablation": "probes patch_activations patch_paths ablate ablation_curve scrub steer patch_subspace",
    "Attribution and read-outs": "probes attribute_logits logit_lens attribute_tokens attribute_inputs linear_readouts",
    "Edges and circuits": "probes Graph Edge attribute_edges patch_edges find_circuit Circuit rank_edges "
    "EdgeRanking check_circuit CircuitTests",
    "Language models": "probes load_model measure_copying copying_prompts forecast_copying explain_copying "
    "CopyingExplanation repair_copying",
    "Tasks of text": "probes Task read_task_file function_vector FunctionVector generate",
    "Results and errors": "probes Result load save_figure ProbeError NoGap",
    "Building blocks": "probes Prompts Batch average last_logits record logit_parts student_interval wilson_interval "
    "shapley_values exact",
}
"""Each page's title, with its package and then its names."""
_INTERNAL = {
    "attach_images",
    "checked_images",
    "claim",
    "check",
    "owners",
    "specimen",
    "laid_out",
    "from_dict",
    "by_episode",
    "part",
    "by_role",
    "position_labels",
    "along_positions",
    "exact",
    "train",
    "hooks",
    "remove_all_hook_fns",
}
"""Methods that other modules need, and that users are not promised."""
_TITLES = {"parameters": "Arguments", "attributes": "Attributes", "returns": "Returns", "raises": "Raises"}
_WIDTH = 100

SETUP = """import torch

import mechicl
import probes

model = mechicl.load("omniglot-zipf-2l")
episodes = mechicl.sample_episodes(model, "icl", 16, label_ranks=(800, 1200))
pairs = mechicl.sample_pairs(model, "swap-labels", 16, label_ranks=(800, 1200))
explanation = mechicl.explain_failure(model, episodes=8)
program = mechicl.fit_program(model, contexts=400)
repairs = mechicl.measure_repairs(model, episodes=8)
mechicl.train_model("runs/tiny", "smoke")
"""
_INDEX = """# Reference

These names, and the commands' flags, stay working in later releases, or [the changelog](../../CHANGELOG.md) says how to
upgrade. So do the model's methods that HookedTransformer has. Other modules and methods are internal.
`help(mechicl.load)` shows the same text as these pages, and `mechicl.__version__` is the release.

| page | package | names |
|---|---|---|
{topics}

## Shared arguments

These mean the same in every function of `probes`. In a signature, `Int[Tensor, "episode position"]` is a tensor of
integers with those two axes.

{shared}

## The examples

The examples use few episodes, to be quick, and follow these lines. `ring.png` and `bar.png` are two drawings,
`episode.toml` is [an episode](../your-data.md#your-own-episode) of them, and `pythia` is
[a language model](../language-models.md).

```python
{setup}```
"""


def names() -> list[str]:
    return [name for topic in TOPICS for name in _names_of(topic)]


def _names_of(topic: str) -> list[str]:
    package, *listed = TOPICS[topic].split()
    return [f"{package}.{name}" for name in listed]


def sections(docstring: str) -> list[griffe.DocstringSection]:
    parsed = griffe.Docstring(inspect.cleandoc(docstring))
    return parsed.parse("google", returns_multiple_items=False, returns_named_value=False, warnings=False)


def shared_arguments() -> dict[str, str]:
    """The arguments that the docstring of ``probes`` describes for all its functions."""
    docstring = (probes.__doc__ or "").replace("Shared arguments:", "Args:")
    found = [section for section in sections(docstring) if section.kind.value == "parameters"]
    return {entry.name: entry.description for section in found for entry in section.value}


def _bullets(described: dict[str, str]) -> str:
    return "\n".join(f"- **`{name}`**: {' '.join(text.split())}" for name, text in described.items())


def _section(section: griffe.DocstringSection) -> str:
    kind = section.kind.value
    if kind == "text":
        return str(section.value)
    if kind == "examples":
        return "\n\n".join(text if part.value == "text" else f"```pycon\n{text}\n```" for part, text in section.value)
    if kind == "returns":
        return f"**Returns:** {section.value[0].description}"
    described = {str(getattr(entry, "name", entry.annotation)): entry.description for entry in section.value}
    return f"**{_TITLES[kind]}:**\n\n{_bullets(described)}"


def _arguments(function: ast.FunctionDef) -> list[str]:
    """Each as the source writes it, with its type and default."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def written(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    found = [text for text in map(written, positional, defaults) if text not in ("self", "cls")]
    if arguments.vararg:
        found.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        found.append("*")
    found += map(written, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        found.append(f"**{ast.unparse(arguments.kwarg)}")
    return found


def _call(opening: str, function: ast.FunctionDef, closing: str) -> str:
    arguments = _arguments(function)
    line = f"{opening}({', '.join(arguments)}){closing}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{opening}(", *(f"    {argument}," for argument in arguments), f"){closing}"])


def _class(node: ast.ClassDef) -> str:
    """With its constructor's arguments, or else with its fields."""
    lines = []
    for line in node.body:
        if isinstance(line, ast.FunctionDef) and line.name == "__init__":
            return _call(f"class {node.name}", line, "")
        if isinstance(line, ast.AnnAssign) and not ast.unparse(line.target).startswith("_"):
            lines.append(f"    {ast.unparse(line.target)}: {ast.unparse(line.annotation)}")
    return "\n".join([f"class {node.name}:", *lines]) if lines else f"class {node.name}"


def _signature(member: Any) -> str:
    """From the source, since griffe takes the quoted axes of a shape for the names of types."""
    [node] = ast.parse(textwrap.dedent(member.source)).body
    if isinstance(node, ast.ClassDef):
        return _class(node)
    if not isinstance(node, ast.FunctionDef):
        return ast.unparse(node)
    result = ast.unparse(node.returns) if node.returns else "None"
    if member.is_attribute:
        return f"{node.name}: {result}"
    return _call(f"def {node.name}", node, f" -> {result}")


def _entry(member: Any, heading: str) -> list[str]:
    signature = _signature(member).replace("'", '"')
    return [heading, f"```python\n{signature}\n```", *map(_section, sections(member.docstring.value))]


def _members(found: Any) -> dict[str, Any]:
    """With those of bases that have no entry of their own."""
    listed = {path.split(".")[1] for path in names()}
    inherited = {name: each for name, each in found.inherited_members.items() if each.target.parent.name not in listed}
    return inherited | found.members


def _page(loader: griffe.GriffeLoader, topic: str) -> str:
    parts = [f"# {topic}", "[The index](README.md) has the shared arguments, and the lines that the examples follow."]
    for path in _names_of(topic):
        value = pkgutil.resolve_name(path)
        found = loader.modules_collection[f"{value.__module__}.{value.__name__}"]
        parts += _entry(found, f"## `{path}`")
        for name, member in _members(found).items():
            if member.docstring and not name.startswith("_") and name not in _INTERNAL:
                parts += _entry(member, f"### `{found.name}.{name}`")
    return "\n\n".join(parts) + "\n"


def _file(topic: str) -> str:
    return f"{topic.lower().replace(' ', '-')}.md"


def _index() -> str:
    rows = []
    for topic, line in TOPICS.items():
        package, *listed = line.split()
        rows.append(f"| [{topic}]({_file(topic)}) | `{package}` | {', '.join(f'`{name}`' for name in listed)} |")
    return _INDEX.format(topics="\n".join(rows), shared=_bullets(shared_arguments()), setup=SETUP)


def pages() -> dict[str, str]:
    """The text of each file."""
    loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
    for package in ("mechicl", "probes"):
        loader.load(package)
    return {"README.md": _index()} | {_file(topic): _page(loader, topic) for topic in TOPICS}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")
