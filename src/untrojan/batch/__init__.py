"""Scanning many models, here or on Ray."""
