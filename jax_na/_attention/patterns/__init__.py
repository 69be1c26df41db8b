"""Patterns say which keys each query may see."""
