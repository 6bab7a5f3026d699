"""Finding the images that carry a trigger."""
