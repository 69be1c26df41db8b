"""Attention in plain jnp, for any dtype and platform. JAX itself differentiates it."""
