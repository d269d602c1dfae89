"""The twins of the model that only training uses. Each has its reference in ``mechicl.model``."""
