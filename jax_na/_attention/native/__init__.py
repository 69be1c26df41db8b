"""What the CPU and CUDA backends share: the FFI, and a forward and backward over it."""
