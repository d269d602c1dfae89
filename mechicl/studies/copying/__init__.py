"""The selection failure in language models, for ``python -m mechicl.copying``. Its probes are in ``probes``."""
