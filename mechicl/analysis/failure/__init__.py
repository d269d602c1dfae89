"""The selection failure: a model ranks the context's two labels correctly, and still answers with a third."""
