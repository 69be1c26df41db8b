"""Plans for the box kernels in csrc/neighborhood/box, which serve large windows on Hopper."""
