"""The colours of the two scorings, and of the two steps at which an answer is lost, in every figure."""

TWO_CHOICE = "C0"
FULL_OUTPUT = "C1"
LOOKUP = "C4"
READOUT = "C2"
