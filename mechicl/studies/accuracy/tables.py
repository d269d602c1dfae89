"""The table of ``evaluate``."""

from mechicl.studies.accuracy.study import Accuracy
from mechicl.task.layout import band_name
from mechicl.text import Table

_NAMES = {"icl": "ICL, held-out classes", "icl_trained": "ICL, trained classes", "iwl": "IWL"}


def accuracy_table(accuracies: list[Accuracy]) -> Table:
    rows = []
    for row in sorted(accuracies, key=lambda row: list(_NAMES).index(row.kind)):
        ranks = band_name(row.ranks) if row.ranks else "labels 0 and 1"
        rows.append([_NAMES[row.kind], ranks, f"{row.two_choice}", f"{row.full}", f"{row.outside}"])
    caption = (
        "Ranks are the labels' for ICL and the classes' for IWL; 1 is the commonest. The paper tests two labels: "
        "ranks 1 to 2 by its text, and by its code the two rarest, labels 0 and 1. "
        "Two-choice sets the right label against another from the context (chance 0.5). Full output takes the "
        "top of all labels, and the last column is how often that is not in the context, as a right IWL answer never "
        "is. The 95% intervals resample characters and label pairs for ICL, and classes for IWL."
    )
    return Table(caption, ["evaluation", "ranks", "two-choice", "full output", "outside the context"], rows)
