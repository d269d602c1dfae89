"""From flags to calls. A command imports the library inside ``main``, so that ``--help`` needs no torch."""
