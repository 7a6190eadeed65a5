"""The fused CPU kernels: numba loops, a file for each primitive."""
