"""The backend of the kernels in csrc/attention/biased: dense and triangle attention with a bias."""
