"""Finding a backdoor: searches measure, and one function decides."""
