"""Finds a dataset's transforms, classifies their steps, and cuts each one at the call.

On a shallow copy of the dataset, a proxy stands where each transform is. It runs the deterministic steps,
records their result and returns a placeholder, which each epoch fills in without the dataset.

An attribute is a transform if it is callable and has `transform` or `augment` in its name, comes from a known
library, holds such a step or is marked. If that gives no safe cut, every callable is tried. A callable that
holds transforms is traced into, unless it draws, uses a live result, sets its attributes or is marked.

The proof: under equal seeds, each probe must replay to the dataset's own sample, and leave the generators in
the same state. Freezing a random step with `deterministic` skips it. While another thread draws, only the
reading thread's draws count, unless the dataset holds a thread or a pool.

A `__getitems__` is compared with `__getitem__` on eight samples, under equal seeds.

In doubt, nothing is split: `Unsplittable` leads to the recorded route.
"""
