"""Tasks of text: their prompts and files, function vectors, and generation."""
