"""Draws per-sample parameters, and lowers torchvision's transforms to the kernels' primitives."""
