"""The names in an explanation, which are the same in Python, in JSON and in the tables."""

from mechicl.studies.shared.names import Name


class Factor(Name):
    """The steps from a label's embedding to its margin. ``factors.py`` has the equations."""

    EMBEDDING_NORM = "embedding norm"
    V_COMPOSITION = "V-composition"
    EARLIER_HEADS = "earlier heads"
    EARLIER_MLPS = "earlier MLPs"
    LABEL_SCALE = "label's LN scale"
    ATTENTION = "attention"
    OV_GAIN = "OV gain"
    ALIGNMENT = "alignment"
    OUTPUT_NORM = "output norm"
    FINAL_SCALE = "final LN scale"
    QUERY_MLPS = "query's MLPs"
    BIAS = "bias"
    REST = "the rest"
    BEST_RIVAL = "best rival"


class Sum(Name):
    """What the factors, or the parts of a logit, come to."""

    COPY = "copy"
    MARGIN = "margin"
    TOTAL = "total"


class Component(Name):
    """The groups among which direct logit attribution splits a logit."""

    BIASES = "biases"
    EMBEDDINGS = "embeddings"
    INDUCTION_HEADS = "induction heads"
    OTHER_HEADS = "other heads"
    MLPS = "MLPs"


class Source(Name):
    """Where a part of the query's residual stream came from."""

    RIGHT_COPY = "right label's copy"
    OTHER_COPY = "other label's copy"
    QUERY_IMAGE = "query image"
    OTHER_POSITIONS = "other positions"
    MLPS = "MLPs"
    BIASES = "biases"


class Cause(Name):
    """The explanations that ``interventions.py`` tests."""

    LOW_BIASES = "low output biases"
    SMALL_OUTPUT_NORMS = "small output norms"
    SMALL_EMBEDDINGS = "small embeddings"
    OVERWRITTEN_LABEL = "overwritten label"
    FAILED_MATCH = "failed match"
    MISALIGNMENT = "misalignment"
    SUPPRESSION = "suppression"
    COMPETITION = "competition"
    WEAK_HEADS = "weak induction heads"
    STRONGER_RIVALS = "stronger rivals"
    MISREAD_COPY = "misread copy"
    MISALIGNMENT_AND_SUPPRESSION = "misalignment and suppression"
