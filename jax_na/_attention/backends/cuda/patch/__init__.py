"""Plans for the patch kernels in csrc/attention/patch. They are made in NumPy, and need no GPU.

docs/kernels.md defines the terms, such as patch, tile, halo, slab, footprint, stencil and job.
"""
