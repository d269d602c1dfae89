"""The encoder and the sequence models. Start with ``transformer.py``. Nothing here knows a file on disk."""
