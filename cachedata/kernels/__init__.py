"""The primitives, and the kernels that run them: in torch ops (the reference), in numba and in CUDA.

Consecutive steps fold into one `Window`: a source box, a resampling or a border, a crop, flips and a finish.
An `InPlaceOp` then changes its output where it lies, for just the samples that drew it. Where passes end does
not depend on the draws: it can show in the last bit, and batches are drawn for in groups of any size.

On the CPU, a few samples at a time go through all passes, while the processor's cache holds them. Resampling
is in float32, since rounding once keeps it within a level of both PIL and tensors; bicubic and Lanczos clamp
between their passes, as PIL does, and bicubic ones are in fixed point. Large outputs are written past the
processor's caches. Huge pages for the store gained nothing beyond the spread.

The torch ops cover every pass on any device, and never wait for it. They take over for what the others lack,
such as float16 and float64 images, or a side of over 20,000 pixels on a GPU. There, one block takes an image
through all its ops in one launch, so a batch of a few huge images uses little of the card.
"""
