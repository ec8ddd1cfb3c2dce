"""The benchmark: cases, one timer, and the report."""
