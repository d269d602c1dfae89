"""From a config to a run. Nothing here imports TransformerLens or captum."""
