"""A model's circuit of edges, and its tests."""
