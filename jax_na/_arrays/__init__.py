"""Checks, dtypes and shapes of plain arrays, for every operation."""
