"""Batches from a dataset that is made of cached ones: concatenations, stacks, wrappers and subclasses."""
