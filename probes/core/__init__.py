"""What every probe is built from: prompts and padding, metrics, results, intervals and facts about the model."""
