"""Runs any model from NumPy to NumPy, on clips of any length and on many streams."""
