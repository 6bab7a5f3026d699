"""From measurements and a calibration file to a verdict. Nothing here runs a model or draws a random number."""
