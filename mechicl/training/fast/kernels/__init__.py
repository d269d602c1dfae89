"""What ``--compile`` runs on a CPU: C++ kernels for everything but the Transformer's matrix products.

The model's tensors are too small for PyTorch's CPU kernels to fill a vector register from within one episode. Here each
lane of a register holds a different episode, or in the encoder a different group of batch norm. Lanes never interact,
so the C++ reads as if it handled one at a time. ``model/transformer.py`` and ``model/encoder.py`` are the reference.
"""
