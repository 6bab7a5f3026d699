"""Trigger inversion: the batched optimiser and its spaces, which scan, explain and repair share."""
