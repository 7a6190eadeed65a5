"""The primitives as batched torch ops. They run on any device, and the others are tested against them."""
