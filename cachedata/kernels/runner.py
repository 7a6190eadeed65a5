"""Runs windows: picks the kernel set, finds the memory and shares the samples out among threads."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from ..errors import CacheError
from . import fused, torch_ops
from .buffers import BufferPool
from .primitives import Images, Window
from .threads import Crew, Job

#: Output elements below which handing work to one more thread costs more than it saves.
_SMALLEST_PART = 500_000


class Runner:
    """With no `cores`, kernels run at once on the calling thread."""

    def __init__(self, buffers: BufferPool, cores: int = 0) -> None:
        kernels = os.environ.get("CACHEDATA_KERNELS") or "numba"
        if kernels not in ("numba", "torch"):
            raise CacheError(f"CACHEDATA_KERNELS is {kernels!r}. Set it to 'numba' or 'torch', or unset it.")
        self._fused = kernels == "numba"
        self._buffers = buffers
        self._cores = cores
        # One core is the caller's: for training, or for helping when it has to wait.
        self._crew = Crew(max(1, cores - 1)) if cores else None

    def allocate(self, sizes: np.ndarray, channels: int, dtype: torch.dtype, planar: bool) -> Images:
        """Room for images of these sizes, one after another."""
        counts = sizes[0] * sizes[1] * channels
        ends = counts.cumsum()
        return Images(self._buffers.take(int(ends[-1]), dtype), ends - counts, sizes, channels, planar)

    def launch(self, images: Images, windows: Sequence[Window]) -> tuple[Images, list[Job]]:
        """The output of the windows, applied in turn. It is ready when all the jobs have been waited for."""
        kernels = []
        held = [images]
        parts = min(2 * self._cores, len(images))
        for window in windows:
            out = self.allocate(window.size, images.channels, window.dtype, window.planar)
            kernel = fused.prepare(held[-1], window, out) if self._fused else None
            if kernel is None:
                kernel, parts = torch_ops.prepare(held[-1], window, out), 1  # Torch has threads of its own.
            kernels.append(kernel)
            held.append(out)
        if self._crew is None:
            _run(kernels, 0, len(images), held)
            return out, []
        parts = max(1, min(parts, sum(step.data.numel() for step in held[1:]) // _SMALLEST_PART))
        edges = [len(images) * part // parts for part in range(parts + 1)]
        return out, [self._crew.submit(partial(_run, kernels, *span, held)) for span in pairwise(edges)]

    def stop(self) -> None:
        """Ends the threads. Unfinished work is done by whoever waits for it."""
        if self._crew is not None:
            self._crew.stop()


def _run(kernels: list[Callable[[int, int], None]], first: int, last: int, held: list[Images]) -> None:
    """`held` keeps the buffers out of the pool until the last write, even if the batch was abandoned."""
    for kernel in kernels:
        kernel(first, last)
