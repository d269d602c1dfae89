"""From an analysis to a figure."""
