"""What every command measures and records about a model."""
