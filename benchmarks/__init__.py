"""Timings against plain baselines. Run each as ``python -m benchmarks.NAME`` on an idle machine."""
