"""Measurements of cachedata against PyTorch's DataLoader, for `cachedata bench` and benchmarks/."""
