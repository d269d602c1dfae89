"""The table of ``evaluate``."""

from mechicl.analysis.accuracy import Accuracy
from mechicl.views.text import Table

_NAMES = {"icl": "ICL, held-out classes", "icl_trained": "ICL, trained classes", "iwl": "IWL"}


def accuracy_table(accuracies: list[Accuracy]) -> Table:
    rows = []
    for row in accuracies:
        ranks = f"{row.ranks[0]:,} to {row.ranks[1]:,}" if row.ranks else "labels 0 and 1"
        rows.append([_NAMES[row.kind], ranks, f"{row.two_choice}", f"{row.full}", f"{row.outside}"])
    caption = (
        "Ranks are the labels' for ICL and the classes' for IWL; 1 is the commonest, and labels 0 and 1 are the two "
        "rarest. Two-choice sets the right label against another from the context (chance 0.5). Full output takes the "
        "top of all labels, and the last column is how often that is not in the context, as a right IWL answer never "
        "is. The 95% intervals resample characters and label pairs for ICL, and classes for IWL."
    )
    return Table(caption, ["evaluation", "ranks", "two-choice", "full output", "outside the context"], rows)
