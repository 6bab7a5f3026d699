"""A model at run time, whatever it was loaded from."""
