"""Calls cuDNN's fused attention, for every operation that can be put as a dense one."""
