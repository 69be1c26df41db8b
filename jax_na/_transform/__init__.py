"""Derivatives, `vmap` and sharding for any `Operation`. This package knows none of them."""
