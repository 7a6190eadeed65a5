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
from .cargo import Cargo
from .primitives import Images, Window
from .threads import Crew, Job

#: Output elements below which handing work to one more thread costs more than it saves.
_SMALLEST_PART = 500_000


def wants_fused() -> bool:
    kernels = os.environ.get("CACHEDATA_KERNELS") or "numba"
    if kernels not in ("numba", "torch"):
        raise CacheError(f"CACHEDATA_KERNELS is {kernels!r}. Set it to 'numba' or 'torch', or unset it.")
    return kernels == "numba"


class Runner:
    """With no `cores`, kernels run at once on the calling thread.

    With `defers`, collation leaves a Recipe where it can, in place of running a field's last kernels.
    """

    def __init__(self, buffers: BufferPool, cores: int = 0, defers: bool = False) -> None:
        self.defers = defers
        self._fused = wants_fused()
        self._buffers = buffers
        self._cores = cores
        # One core is the caller's: for training, or for helping when it has to wait.
        self._crew = Crew(max(1, cores - 1)) if cores else None

    def allocate(self, sizes: np.ndarray, channels: int, dtype: torch.dtype, planar: bool) -> Images:
        return Images.packed(sizes, channels, planar, partial(self._buffers.take, dtype=dtype))

    def launch(self, images: Images, windows: Sequence[Window]) -> tuple[Images, list[Job]]:
        """The output of the windows, applied in turn. It is ready when all the jobs have been waited for."""
        kernels = []
        held = [images]
        divisible = True
        for window in windows:
            out = self.allocate(window.size, images.channels, window.dtype, window.planar)
            kernel = self._fused_kernel(held[-1], window, out) if self._fused else None
            if kernel is None:  # Torch has threads of its own.
                kernel, divisible = partial(_run_torch_ops, held[-1], window, out), False
            kernels.append(kernel)
            held.append(out)
        parts = sum(step.data.numel() for step in held[1:]) // _SMALLEST_PART if divisible else 1
        return out, self.share(partial(_run, kernels, held), len(images), parts)

    def _fused_kernel(self, source: Images, window: Window, out: Images) -> Callable[[int, int], None] | None:
        kernel, wide = fused.prepare(source, window, out), window.before_narrowing(source.data.dtype)
        if kernel is not None or wide is None:
            return kernel
        # Numba has no 16-bit floats. A byte finds its own in a table, but a float needs torch's cast.
        floats = self.allocate(wide.size, source.channels, wide.dtype, wide.planar)
        kernel = fused.prepare(source, wide, floats)
        return kernel and partial(_run_and_narrow, kernel, floats, out)

    def share(self, work: Callable[[int, int], None], count: int, parts: int) -> list[Job]:
        """Starts `work(first, last)` on up to `parts` ranges that together make up `range(count)`."""
        if self._crew is None:
            work(0, count)
            return []
        parts = max(1, min(parts, 2 * self._cores, count))
        edges = [count * part // parts for part in range(parts + 1)]
        return [self._crew.submit(partial(work, *span)) for span in pairwise(edges)]

    def stop(self) -> None:
        """Ends the threads. Unfinished work is done by whoever waits for it."""
        if self._crew is not None:
            self._crew.stop()


def _run(kernels: list[Callable[[int, int], None]], held: list[Images], first: int, last: int) -> None:
    """`held` keeps the buffers out of the pool until the last write, even if the batch was abandoned."""
    for kernel in kernels:
        kernel(first, last)


def _run_torch_ops(source: Images, window: Window, out: Images, first: int, last: int) -> None:
    """The range is always the whole batch."""
    cargo = Cargo()
    kernel = torch_ops.prepare(source, window, out, cargo)
    cargo.data = cargo.pack(torch.empty(cargo.nbytes, dtype=torch.uint8, device="cpu"))
    kernel(source.data, out.data)


@torch.inference_mode()
def _run_and_narrow(
    kernel: Callable[[int, int], None], floats: Images, out: Images, first: int, last: int
) -> None:
    kernel(first, last)
    span = slice(int(out.offsets[first]), out.part(slice(first, last)).end)
    out.data[span].copy_(floats.data[span])
