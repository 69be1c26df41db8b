"""Plans for the patch kernels in csrc/neighborhood/patch. Pure NumPy, so they need no GPU.

docs/kernels.md defines the terms: row, column, patch, tile, halo, slab, box, step, pattern, job.
"""
