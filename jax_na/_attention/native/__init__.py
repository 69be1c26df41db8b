"""What the CPU and CUDA backends share: flat operands, and the order of the passes."""
