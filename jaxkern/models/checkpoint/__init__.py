"""Finds and reads the files of any family's checkpoint."""
