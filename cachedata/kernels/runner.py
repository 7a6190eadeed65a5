"""Runs windows: picks the kernel set, finds the memory and shares the samples out among threads."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch

from ..errors import CacheError
from . import fused, torch_ops
from .buffers import BufferPool
from .primitives import Images, Window

#: Output elements below which handing work to one more thread costs more than it saves.
_SMALLEST_PART = 500_000
_THREAD_NAME = "cachedata-kernels"


class Runner:
    """With `threads=0` kernels run on the calling thread. Otherwise threads start when first needed."""

    def __init__(self, buffers: BufferPool, threads: int = 0) -> None:
        kernels = os.environ.get("CACHEDATA_KERNELS") or "numba"
        if kernels not in ("numba", "torch"):
            raise CacheError(f"CACHEDATA_KERNELS is {kernels!r}. Set it to 'numba' or 'torch', or unset it.")
        self._fused = kernels == "numba"
        self._buffers = buffers
        self._threads = threads
        self._executor: ThreadPoolExecutor | None = None

    def allocate(self, sizes: np.ndarray, channels: int, dtype: torch.dtype, planar: bool) -> Images:
        """Room for images of these sizes, one after another."""
        counts = sizes[0] * sizes[1] * channels
        ends = counts.cumsum()
        return Images(self._buffers.take(int(ends[-1]), dtype), ends - counts, sizes, channels, planar)

    def launch(self, images: Images, windows: Sequence[Window]) -> tuple[Images, list[Future[None]]]:
        """The output of the windows, applied in turn. It is ready when all the futures are."""
        kernels = []
        held = [images]
        parts = min(self._threads, len(images))
        for window in windows:
            out = self.allocate(window.size, images.channels, window.dtype, window.planar)
            kernel = fused.prepare(held[-1], window, out) if self._fused else None
            if kernel is None:
                kernel, parts = torch_ops.prepare(held[-1], window, out), 1  # Torch has threads of its own.
            kernels.append(kernel)
            held.append(out)
        if not self._threads:
            _run(kernels, 0, len(images), held)
            return out, []
        if self._executor is None:
            self._executor = ThreadPoolExecutor(self._threads, _THREAD_NAME)
        parts = max(1, min(parts, sum(step.data.numel() for step in held[1:]) // _SMALLEST_PART))
        edges = [len(images) * part // parts for part in range(parts + 1)]
        return out, [self._executor.submit(_run, kernels, *span, held) for span in pairwise(edges)]

    def stop(self, finish_work: bool) -> None:
        """Ends the threads."""
        executor, self._executor = self._executor, None
        if executor is not None:
            # The garbage collector may call this from one of those very threads.
            outside = not threading.current_thread().name.startswith(_THREAD_NAME)
            executor.shutdown(wait=outside, cancel_futures=not finish_work)


def _run(kernels: list[Callable[[int, int], None]], first: int, last: int, held: list[Images]) -> None:
    """`held` keeps the buffers out of the pool until the last write, even if the batch was abandoned."""
    for kernel in kernels:
        kernel(first, last)
