"""The ResNet encoder and the causal Transformer."""
