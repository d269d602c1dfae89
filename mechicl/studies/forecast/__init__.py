"""Each label's accuracy, forecast from the weights, and the check of that forecast."""
