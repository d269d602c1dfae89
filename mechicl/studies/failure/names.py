"""The names in an explanation, which are the same in Python, in JSON and in the tables."""

from mechicl.studies.shared.names import Name


class Factor(Name):
    """The steps from the lookup to the leading label's margin. ``factors.py`` defines them."""

    ATTENTION = "attention"
    ABSTENTION = "abstention"
    ALIGNMENT = "alignment"
    OUTPUT_NORM = "output norm"
    BIAS = "bias"
    BEST_RIVAL = "best rival"


class Sum(Name):
    """What the factors come to."""

    COPY = "copy"
    MARGIN = "margin"
    TOTAL = "total"


class Cause(Name):
    """The explanations that ``interventions.py`` tests."""

    UNDECIDED_LOOKUP = "undecided lookup"
    SHORT_OUTPUT_WEIGHTS = "short output weights"


FLAT_BONUS = "flat bonus"
"""The control among the interventions."""
