"""The conditions of the studies that ask where the selection failure comes from, and what prevents it."""

from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]


def copy_episodes(layers: int) -> list[Settings]:
    """Further training of a checkpoint, in which either the labels' own weights learn or the shared circuit does."""
    circuit = ",".join(["ln_final", *(f"L{layer}" for layer in range(layers))])
    return [
        # Rare labels are copied; are the answer as often, with nothing to copy; are copied, with their weights frozen.
        {"alpha": 0.0, "p_bursty": 1.0, "p_relabel": 0.0, "freeze": circuit},
        {"alpha": 0.0, "p_bursty": 0.0, "p_relabel": 0.0, "freeze": circuit},
        {"alpha": 0.0, "p_bursty": 1.0, "p_relabel": 0.0, "freeze": "W_E,W_U,b_U"},
        # Common labels are copied in episodes that memory cannot answer, and in episodes that it can.
        {"alpha": 1.0, "p_bursty": 0.9, "p_relabel": 1.0, "freeze": circuit},
        {"alpha": 1.0, "p_bursty": 0.9, "p_relabel": 0.0, "freeze": circuit},
    ]


def _arm(output: str, freeze: str = "", reset_labels_every: int = 0, p_relabel: float = 0.0) -> Settings:
    """The output weights are ``tied`` to the label embeddings, start as a ``copy`` of them, or are ``independent``."""
    return {
        "tie_output": output == "tied",
        "copy_output": output != "independent",
        "freeze": freeze,
        "reset_labels_every": reset_labels_every,
        "p_relabel": p_relabel,
    }


# The output bias starts at zero, so a model that has it frozen has none.
CURE_ARMS = {
    "usual recipe": _arm("copy"),
    "tied, frozen, no bias": _arm("tied", "W_E,W_U,b_U"),
    "tied, frozen, bias": _arm("tied", "W_E,W_U"),
    "tied, trained, no bias": _arm("tied", "b_U"),
    "tied, trained, bias": _arm("tied"),
    "independent, frozen, no bias": _arm("independent", "W_E,W_U,b_U"),
    "independent, frozen, bias": _arm("independent", "W_E,W_U"),
    "independent, trained, no bias": _arm("independent", "b_U"),
    "independent, trained, bias": _arm("independent"),
    "resets": _arm("copy", reset_labels_every=250),
    "relabelling": _arm("copy", p_relabel=0.25),
}
THE_CURE = CURE_ARMS["tied, frozen, no bias"]
CURE_PAPER_ARMS: dict[str, Settings] = {
    "the cure, the paper's initial weights": {**THE_CURE, "init": "paper"},
    "the cure, the quick recipe's initial weights": {**THE_CURE, "init": "quick"},
}

# The quick recipe's label embeddings are 17 times the paper's. A tied vector is read as well as written.
CURE_SCALE_ARMS: dict[str, Settings] = {
    "larger label vectors": {**THE_CURE, "label_scale": 17.0, "final_gain": 1.0},
    "larger logits alone": {**THE_CURE, "label_scale": 1.0, "final_gain": 17.0},
}
