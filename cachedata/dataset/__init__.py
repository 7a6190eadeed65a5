"""`CachedDataset`."""
