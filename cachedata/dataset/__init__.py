"""`CachedDataset`, which ties tracing, building and batching together.

Our loader has the dataset checked when an epoch starts. Under other loaders that also happens in each worker,
and in 1% of the time; under plain indexing, at `len()`, at sample 0 and at a sample that was read before.
The check reads arrays whole, unless Linux 6.7 or later shows that they were not written to. Where it sees no
change, a recomputed sample that differs rebuilds the cache, and a second difference ends caching.

`open` yields a joint transform's arguments where its results were, and the method's results under `only=`.
It cannot give back live steps on labels, or boxes of an albumentations Compose that was cut in the middle.
"""
