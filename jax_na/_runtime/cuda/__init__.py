"""Compiles CUDA kernels for their calls and launches them. docs/compiling.md describes how."""
