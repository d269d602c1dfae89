"""Each label's accuracy, forecast from a few episodes, and the check of that forecast."""
