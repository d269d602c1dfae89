"""The probing commands on a language model and a task of the user's own."""
