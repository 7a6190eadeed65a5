"""The primitives, and the kernels that run them: in torch ops (the reference), in numba and in CUDA."""
