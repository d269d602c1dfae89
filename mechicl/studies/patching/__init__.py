"""Which activations carry the answer."""
