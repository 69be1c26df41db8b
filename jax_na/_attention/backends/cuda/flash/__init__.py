"""Plans and launches the flash kernels in csrc/attention/flash."""
