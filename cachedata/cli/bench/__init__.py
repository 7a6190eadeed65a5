"""Measurements of cachedata against PyTorch's DataLoader, for `cachedata bench` and the scripts in benchmarks/."""
