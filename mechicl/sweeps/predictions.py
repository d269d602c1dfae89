"""What our account of the selection failure predicts for each condition of a study, committed before its first run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Prediction:
    """Where full-output ICL will end in every seed. ``labels`` is ``commonest``, ``rarest`` or ``untrained``."""

    condition: Settings
    labels: str
    least: float
    most: float
    because: str


# These start from omniglot-paper-28, which scores 0.33 and 0.02 on those labels.
_CIRCUIT, _TABLES = "ln_final,L0,L1", "W_E,W_U,b_U"
LESSONS = (
    Prediction(
        {"alpha": 0.0, "p_bursty": 1.0, "p_relabel": 0.0, "freeze": _CIRCUIT},
        *("rarest", 0.3, 1.0, "five more copy episodes for each label, and its own weights train"),
    ),
    Prediction(
        {"alpha": 0.0, "p_bursty": 0.0, "p_relabel": 0.0, "freeze": _CIRCUIT},
        *("rarest", 0.0, 0.1, "each label is the answer just as often, but with nothing to copy"),
    ),
    Prediction(
        {"alpha": 0.0, "p_bursty": 1.0, "p_relabel": 0.0, "freeze": _TABLES},
        *("rarest", 0.0, 0.1, "the same episodes, but only the shared circuit can learn"),
    ),
    Prediction(
        {"alpha": 1.0, "p_bursty": 0.9, "p_relabel": 1.0, "freeze": _CIRCUIT},
        *("commonest", 0.6, 1.0, "half as many copy episodes as below, but memory cannot answer them"),
    ),
    Prediction(
        {"alpha": 1.0, "p_bursty": 0.9, "p_relabel": 0.0, "freeze": _CIRCUIT},
        *("commonest", 0.0, 0.45, "thousands more copy episodes, which memory answers"),
    ),
)

# The same conditions from omniglot-paper-12l. The bounds were set halfway through its run, at 0.33 and 0.40.
_DEEP_CIRCUIT = ",".join(["ln_final", *(f"L{layer}" for layer in range(12))])
LESSONS_12L = tuple(
    replace(
        each,
        condition={key: _DEEP_CIRCUIT if value == _CIRCUIT else value for key, value in each.condition.items()},
        least=least,
        most=most,
    )
    for each, (least, most) in zip(LESSONS, [(0.65, 1), (0, 0.55), (0, 0.65), (0.6, 1), (0, 0.45)], strict=True)
)


def _arm(output: str, freeze: str = "", reset_labels_every: int = 0, p_relabel: float = 0.0) -> Settings:
    """The output weights are ``tied`` to the label embeddings, start as a ``copy`` of them, or are ``independent``."""
    tables = {"tie_output": output == "tied", "copy_output": output != "independent", "freeze": freeze}
    return tables | {"reset_labels_every": reset_labels_every, "p_relabel": p_relabel}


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
# The first two arms had been tried beforehand, with one seed and with two. The others had not.
CURE = tuple(
    Prediction(CURE_ARMS[arm], labels, least, most, because)
    for arm, labels, least, most, because in (
        ("usual recipe", "commonest", 0.0, 0.3, "their weights drift apart to serve memory"),
        ("usual recipe", "untrained", 0.0, 0.1, "they are only ever pushed down"),
        ("tied, frozen, no bias", "commonest", 0.9, 1.0, "no label has a weight of its own that could drift"),
        ("tied, frozen, no bias", "untrained", 0.9, 1.0, "one map copies every label, seen or not"),
        ("tied, frozen, bias", "commonest", 0.8, 1.0, "the bias favours them"),
        ("tied, frozen, bias", "untrained", 0.0, 0.6, "the bias alone can push them down"),
        ("tied, trained, no bias", "commonest", 0.0, 0.6, "tying does not stop their weights from growing for memory"),
        ("tied, trained, no bias", "untrained", 0.0, 0.3, "pushing them down moves their embeddings too"),
        ("tied, trained, bias", "commonest", 0.0, 0.6, "as without the bias"),
        ("tied, trained, bias", "untrained", 0.0, 0.3, "as without the bias"),
        ("independent, frozen, no bias", "rarest", 0.0, 0.05, "no map takes random embeddings to unrelated outputs"),
        ("independent, frozen, bias", "rarest", 0.0, 0.05, "as without the bias"),
        ("independent, trained, no bias", "rarest", 0.0, 0.2, "each label must learn its copy, from two episodes"),
        ("independent, trained, bias", "rarest", 0.0, 0.2, "as without the bias"),
        (
            "resets",
            "rarest",
            0.6,
            1.0,
            "the blocks learn to copy any label, and the weights have half as long to drift",
        ),
        ("resets", "untrained", 0.0, 0.3, "once the resets end, they are pushed down again"),
        ("relabelling", "commonest", 0.7, 1.0, "memory cannot answer their relabelled episodes"),
        ("relabelling", "untrained", 0.0, 0.1, "relabelling never draws them"),
    )
)


THE_CURE = CURE_ARMS["tied, frozen, no bias"]
CURE_LONG = (
    Prediction(THE_CURE, "commonest", 0.8, 1.0, "memory grows stronger, but their weights cannot drift"),
    Prediction(THE_CURE, "untrained", 0.9, 1.0, "the many rare classes keep the shared map in use"),
)
_PAPER_ARMS = {
    "the cure, the paper's initial weights": {**THE_CURE, "init": "paper"},
    "the cure, the quick recipe's initial weights": {**THE_CURE, "init": "quick"},
}
_SMALL, _LARGE = _PAPER_ARMS.values()
CURE_PAPER = (
    Prediction(_SMALL, "untrained", 0.0, 0.5, "frozen at a seventeenth of the size, the weights give faint logits"),
    Prediction(_LARGE, "untrained", 0.75, 1.0, "the cure does not depend on a frozen encoder"),
    Prediction(_LARGE, "commonest", 0.6, 1.0, "the same, though this encoder learns to serve memory"),
)

LESSON_STUDIES = {"lessons": LESSONS, "lessons-12l": LESSONS_12L}
PREDICTIONS = LESSON_STUDIES | {"cure": CURE, "cure-long": CURE_LONG, "cure-paper": CURE_PAPER}
CURE_STUDIES = ("cure", "cure-long", "cure-paper")
NAMED_CONDITIONS = CURE_ARMS | _PAPER_ARMS


def conditions(predictions: Sequence[Prediction]) -> list[Settings]:
    """Each once, in order."""
    return list({repr(each.condition): each.condition for each in predictions}.values())
