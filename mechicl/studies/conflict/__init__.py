"""Memory against context: which wins, where, and how to choose."""
