"""The two steps at which an answer from the context is lost, the tests of each, and the verdict."""
