"""Write docs/api.md from the docstrings, with griffe2md. A test checks that it is current."""

import re
from importlib import import_module
from typing import Any

import griffe
from griffe2md import render_object_docs

from study.scripts.results import ROOT

PAGE = ROOT / "docs" / "api.md"
TOPICS = {
    "Models": "mechicl load HookedModel save train_model MechiclError",
    "Episodes": "mechicl sample_episodes Episodes sample_pairs Pairs make_episode read_episode OwnEpisode",
    "Accuracy and the circuit": "mechicl measure_accuracy Accuracy Estimate head_scores head_roles attribute_pixels "
    "study_circuit CircuitStudy plot",
    "The selection failure": "mechicl explain_failure Explanation verdict forecast_selection check_forecast "
    "ForecastCheck repair_model measure_repairs Repairs trace_training History",
    "Memory against context": "mechicl score_conflicts ConflictOutcomes study_conflict ConflictStudy top_activations "
    "TopActivations",
    "Attention and weights": "probes attention_scores copying_scores composition_scores",
    "Patching and ablation": "probes patch_activations patch_paths ablate ablation_curve",
    "Directions": "probes steer patch_subspace",
    "Attribution and read-outs": "probes attribute_logits logit_lens attribute_tokens attribute_inputs linear_readouts",
    "Edges and circuits": "probes Graph Edge attribute_edges patch_edges find_circuit Circuit rank_edges "
    "EdgeRanking check_circuit CircuitTests",
    "Copying in language models": "probes measure_copying copying_prompts forecast_copying explain_copying "
    "CopyingExplanation repair_copying",
    "Results and building blocks": "probes Result save_figure last_logits record logit_parts shapley_values "
    "exact ProbeError NoGap",
}
_INTERNAL = (
    "attach_images",
    "checked_images",
    "claim",
    "check",
    "owners",
    "exact",
    "train",
    "hooks",
    "remove_all_hook_fns",
)
"""Methods that other modules need, and that users are not promised."""

SETUP = """import torch

import mechicl
import probes

model = mechicl.load("omniglot-zipf-2l")
episodes = mechicl.sample_episodes(model, "icl", 16, label_ranks=(800, 1200))
pairs = mechicl.sample_pairs(model, "swap-labels", 16, label_ranks=(800, 1200))
explanation = mechicl.explain_failure(model, episodes=8)
repairs = mechicl.measure_repairs(model, episodes=8)
mechicl.train_model("runs/tiny", "smoke")
"""

_INTRODUCTION = f"""# API reference

`python -m scripts.api` writes this page from the docstrings, and `help(mechicl.load)` shows the same text. These names,
and the commands' flags, stay working in later releases. So do the model's methods that HookedTransformer has. Other
modules and methods are internal. `mechicl.__version__` is the release.

| command | function |
|---|---|
| `train` | `train_model` |
| `evaluate` | `measure_accuracy` |
| `attention` | `head_scores`, `head_roles` |
| `patch`, `attribute` | the [probes](probes.md), and `attribute_pixels` |
| `circuit` | `study_circuit` |
| `explain`, with `--forecast` or `--training` | `explain_failure`, `check_forecast`, `trace_training` |
| `conflict` | `study_conflict` |
| `repair` | `measure_repairs`, `repair_model` |
| `copying` | `probes.measure_copying` and [its neighbours](#copying-in-language-models) |
| `predict` | `make_episode`, `read_episode` |

The tests run every example but those on `pythia`, [a language model](language-models.md) that must be downloaded. They
use few episodes, to be quick, and follow these lines. `ring.png` and `bar.png` are
two drawings, and `episode.toml` is [an episode](your-data.md#your-own-episode) of them.

```python
{SETUP}```
"""


def names() -> list[str]:
    return [f"{line.split()[0]}.{name}" for line in TOPICS.values() for name in line.split()[1:]]


def _entry(loader: griffe.GriffeLoader, path: str) -> str:
    package, name = path.split(".")
    found = loader.modules_collection[f"{getattr(import_module(package), name).__module__}.{name}"]
    members = [
        key
        for key, member in found.all_members.items()
        if member.docstring and not key.startswith("_") and key not in _INTERNAL
    ]
    options: dict[str, Any] = {"heading_level": 3, "summary": False, "show_bases": False, "show_root_full_path": False}
    options |= {"members": members or False, "inherited_members": True, "docstring_section_style": "list"}
    text = render_object_docs(found, options | {"separate_signature": True, "merge_init_into_class": False})
    # The signatures give the types no room, and the page has no anchors for them to link to.
    text = re.sub(r" \(<code>.*?</code>\) – ", ": ", text).replace("**Parameters:**", "**Arguments:**")
    text = re.sub(r"\[(\*\*\w+\*\*)\]\(#[\w.]+\)", r"\1", re.sub(r"^- <code>.*?</code> – ", "", text, flags=re.M))
    text = text.replace(f"### `{name}`", f"### `{path}`", 1).replace(f"#### `{found.path}.", f"#### `{name}.")
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"[ \t]+$", "", text, flags=re.M)).strip()


def page() -> str:
    loader = griffe.GriffeLoader(search_paths=[ROOT], docstring_parser="google", allow_inspection=False)
    loader.docstring_options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    for package in ("mechicl", "probes"):
        loader.load(package)
    parts = [_INTRODUCTION, " · ".join(f"[{topic}](#{topic.lower().replace(' ', '-')})" for topic in TOPICS)]
    for topic, line in TOPICS.items():
        package, *listed = line.split()
        parts += [f"## {topic}", *(_entry(loader, f"{package}.{name}") for name in listed)]
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
