"""The backends of cuDNN's fused attention, one for each pattern."""
