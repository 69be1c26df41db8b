"""The backend of the patch, flash and list kernels."""
