"""Why the model gave its answer to one episode."""
