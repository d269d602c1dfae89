"""Images: where they come from, and how they become classes."""
