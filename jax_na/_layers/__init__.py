"""The halves of the layers that nnx and linen share. This package imports no Flax."""
