"""`CachedDataset`, which ties tracing, building and batching together."""
