"""The attention engine: a pattern and a score go in, and a backend computes them."""
