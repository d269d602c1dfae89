"""Which parts of the model, or of its input, make the logit difference."""
