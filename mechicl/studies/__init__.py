"""A folder for each study, which measures and shows. ``shape.py`` has what their results have in common."""
