"""Models built on the ops."""
