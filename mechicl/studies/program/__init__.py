"""The account of how a model answers, as a page of equations with fitted terms."""
