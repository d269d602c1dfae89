"""From classes and labels to episodes and their counterfactuals. Nothing here knows a model."""
