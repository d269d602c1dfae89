"""The study of the selection failure: why a model answers with a label that is not in its context."""
