"""Functions of functions, which read a program as a graph and rewrite it."""
