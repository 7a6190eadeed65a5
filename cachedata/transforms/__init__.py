"""Draws per-sample parameters, and lowers torchvision's transforms to the kernels' primitives.

A batch whose tensors differ in their channels, or a joint call whose members differ in size, runs as written,
which `explain()` cannot foresee. A view must not change the image for the next one, so a step that works in
place or is not torchvision's is batched there only after one that copies.

Two results differ on purpose. Noise comes from a generator of our own, normal out to 5.7 standard deviations.
Torch's antialiased resize to a width of one pixel repeats its first row, and ours computes every row.
"""
