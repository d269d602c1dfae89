"""The keys of the study's results. Each is the text that released JSON has, and has a ``label`` to show."""

from enum import StrEnum


class Key(StrEnum):
    __repr__ = str.__repr__

    @property
    def label(self) -> str:
        return label_of(self)


class Factor(Key):
    """The steps from a label's embedding to its margin. ``explain/factors.py`` has the equations."""

    EMBEDDING_NORM = "embedding's length"
    V_COMPOSITION = "relay"
    EARLIER_HEADS = "earlier heads"
    EARLIER_MLPS = "earlier MLPs"
    LABEL_SCALE = "label's scale"
    ATTENTION = "attention"
    OV_GAIN = "OV gain"
    ALIGNMENT = "alignment"
    OUTPUT_NORM = "output length"
    FINAL_SCALE = "final scale"
    QUERY_MLPS = "query's MLPs"
    BIAS = "bias"
    REST = "the rest"
    BEST_RIVAL = "best rival"


class Sum(Key):
    """What the factors, or the parts of a logit, come to."""

    COPY = "copy"
    MARGIN = "lead"
    TOTAL = "total"


class Component(Key):
    """The groups among which direct logit attribution splits a logit."""

    BIASES = "biases"
    EMBEDDINGS = "embeddings"
    INDUCTION_HEADS = "induction heads"
    OTHER_HEADS = "other heads"
    MLPS = "MLPs"


class Source(Key):
    """Where a part of the query's residual stream came from."""

    RIGHT_COPY = "right label's copy"
    OTHER_COPY = "other label's copy"
    QUERY_IMAGE = "query image"
    OTHER_POSITIONS = "other positions"
    MLPS = "MLPs"
    BIASES = "biases"


class Cause(Key):
    """The explanations that ``explain/interventions.py`` tests."""

    LOW_BIASES = "prior (biases)"
    SMALL_OUTPUT_NORMS = "prior (norms)"
    SMALL_EMBEDDINGS = "short embeddings"
    OVERWRITTEN_LABEL = "overwritten label"
    FAILED_MATCH = "failed match"
    MISALIGNMENT = "weak copy"
    SUPPRESSION = "suppression"
    COMPETITION = "competition"
    WEAK_HEADS = "faint heads"
    STRONGER_RIVALS = "stronger rivals"
    MISREAD_COPY = "misread code"
    MISALIGNMENT_AND_SUPPRESSION = "weak copy and suppression"


class Role(Key):
    """A label's part in a training episode."""

    COPIED = "lesson"
    """It is the answer, and the context shows it."""
    RECALLED = "recall"
    """It is the answer, and the context does not show it."""
    DISTRACTOR = "distractor"
    """The context shows it, and it is not the answer."""
    ABSENT = "absent"


class Method(Key):
    """A repair or a baseline."""

    NONE = "none"
    REWRITE = "rewrite"
    REROUTE = "reroute"
    AMPLIFY = "amplify"
    BONUS = "bonus"
    SPARING_BONUS = "sparing bonus"
    MASK = "mask"
    RETRAIN = "retrain"


_LABELS: dict[str, str] = {
    Factor.EMBEDDING_NORM: "embedding norm",
    Factor.V_COMPOSITION: "V-composition",
    Factor.LABEL_SCALE: "label's LN scale",
    Factor.OUTPUT_NORM: "output norm",
    Factor.FINAL_SCALE: "final LN scale",
    Sum.MARGIN: "margin",
    Cause.LOW_BIASES: "low output biases",
    Cause.SMALL_OUTPUT_NORMS: "small output norms",
    Cause.SMALL_EMBEDDINGS: "small embeddings",
    Cause.MISALIGNMENT: "misalignment",
    Cause.WEAK_HEADS: "weak induction heads",
    Cause.MISREAD_COPY: "misread copy",
    Cause.MISALIGNMENT_AND_SUPPRESSION: "misalignment and suppression",
    Role.COPIED: "copied",
    Role.RECALLED: "recalled",
}


def label_of(key: str) -> str:
    """Also for a key that was read back from JSON, as plain text."""
    return _LABELS.get(key, str(key))
