"""New output weights that close the gap, and the controls that they must beat."""
