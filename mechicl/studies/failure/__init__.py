"""Splitting the right label's margin into factors, testing causes by intervention, and the verdict."""
