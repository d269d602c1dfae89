"""The model's answer to a user's own episode."""
