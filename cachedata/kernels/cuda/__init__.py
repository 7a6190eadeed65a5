"""The fused CUDA kernels: their sources, their arguments, compiling, and the self-test at first use."""
