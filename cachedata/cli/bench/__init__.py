"""Measures cachedata against the stock loader, for `cachedata bench` and the scripts in benchmarks/."""
