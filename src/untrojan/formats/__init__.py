"""One loader and saver for each kind of model file."""
