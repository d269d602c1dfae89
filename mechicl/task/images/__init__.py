"""From files to images by class."""
