"""Finding a trigger nobody told us about."""
