"""The factors over training, and the episodes that move them."""
