"""Memory against context: which wins, and where."""
