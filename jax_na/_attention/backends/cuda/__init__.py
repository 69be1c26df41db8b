"""The backend of the patch and box kernels, which take windows and bands on a GPU."""
