"""Maintainers' tools. Run each as ``python -m scripts.NAME``."""
