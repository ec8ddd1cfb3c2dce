"""A module for each kind of kernel: what it takes, when it pays, its layout, and its call."""
