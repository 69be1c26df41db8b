"""Plans for the box kernels in csrc/attention/box, which serve large windows on Hopper."""
