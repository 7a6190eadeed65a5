"""Stores in memory and on disk, their manifests, and the roots that hold caches."""
