"""The backends, none of which imports another."""
