"""What makes the results and fills in the pages. Run each as ``python -m study.scripts.NAME``."""
