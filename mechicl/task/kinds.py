"""The names of episodes and counterfactuals, apart from torch so that ``--help`` can list them."""

KINDS = ("bursty", "non_bursty", "icl", "icl_trained", "iwl", "flipped", "label_only")

COUNTERFACTUALS = {
    "swap-labels": "the two labels change places, so the other label becomes right",
    "swap-images": "the two classes' images change places under the same labels, so the other label becomes right",
    "swap-query": "the query becomes an image of the other class, so the other label becomes right",
    "remove-support": "images of a third class replace those that match the query, so neither label is right",
    "change-rank": "two labels of another frequency rank (by default the rarest) replace the episode's two",
    "swap-class": "the query, whose class is not in the context, becomes an image of another such training class",
    "conflict": "two training classes take each other's labels, so the context contradicts memory",
}
OF_TRAINING_CLASSES = ("swap-class", "conflict")
"""The counterfactuals whose episodes show training classes under their own labels."""
