"""Baselines, the papers' experiments and timings. Not part of the package."""
