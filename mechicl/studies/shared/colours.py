"""The colours of the two scorings, in every figure."""

TWO_CHOICE = "C0"
FULL_OUTPUT = "C1"
