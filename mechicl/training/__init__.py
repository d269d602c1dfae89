"""Training. Nothing here imports TransformerLens or captum."""
