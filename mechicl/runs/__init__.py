"""From a model to a folder, and back."""
