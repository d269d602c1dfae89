"""Measurements that know about classes, labels and ranks."""
