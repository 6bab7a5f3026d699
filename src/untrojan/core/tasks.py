"""What a model's outputs stand for."""

from typing import Literal

Task = Literal["classification", "multi-label", "embedding"]
