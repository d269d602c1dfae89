"""A model's accuracies, by the rank of the labels."""
