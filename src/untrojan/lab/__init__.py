"""Training and measuring models whose truth is known."""
