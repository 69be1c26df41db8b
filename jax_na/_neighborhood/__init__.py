"""Neighborhood attention: its interface, its geometry and its routes."""
