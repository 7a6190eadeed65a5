"""Runs passes: picks the kernel set, finds the memory and shares the samples out among threads."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from ..errors import CacheError
from .boxes import DECODING_COST, EncodedImages, cut_out
from .buffers import BufferPool
from .cpu import background, kernel_set
from .cpu.kernel_set import RangeKernel
from .inplace_ops import InPlaceOp
from .param_buffer import Kernel, ParamBuffer
from .primitives import Images, Normalize, Pass, Pointwise, Window
from .reference.inplace_ops import prepare_inplace
from .reference.kernel_set import prepare_window
from .stages import Stage, stages
from .stand_ins import can_stand_in, stand_in
from .threads import Job, ThreadPool

#: Output elements below which handing work to one more thread costs more than it saves.
_SMALLEST_PART = 500_000
#: Elements that go through all the passes before the next ones start, while the CPU's cache holds them.
_TOGETHER = 320_000


def wants_fused() -> bool:
    kernels = os.environ.get("CACHEDATA_KERNELS") or "numba"
    if kernels not in ("numba", "torch"):
        raise CacheError(f"CACHEDATA_KERNELS is {kernels!r}. Set it to 'numba' or 'torch', or unset it.")
    return kernels == "numba"


class Runner:
    """A launcher of CPU kernels. With no `cores`, they run at once on the calling thread.

    With `defers`, collation leaves PendingImages where it can, instead of running a field's last kernels.
    """

    #: Where the steps run that are marked `batched`.
    device = torch.device("cpu")
    #: Whether nobody wants the output, so that a loop which is not compiled is just asked for.
    rehearses = False

    def __init__(self, buffers: BufferPool, cores: int = 0, defers: bool = False) -> None:
        self.defers = defers
        #: The same for the recorded route, where that is possible under any `collate_fn`.
        self.defers_recorded = defers
        self._fused, self._stands_in = wants_fused(), background.is_wanted()
        self._buffers = buffers
        self._cores = cores
        # One core is the caller's: for training, or for helping when it has to wait.
        self._thread_pool = ThreadPool(max(1, cores - 1)) if cores else None

    def allocate(self, sizes: np.ndarray, channels: int, dtype: torch.dtype, planar: bool) -> Images:
        return Images.packed(sizes, channels, planar, dtype, self._buffers.take)

    def launch(
        self, images: Images, passes: Sequence[Pass], into: Images | None = None
    ) -> tuple[Images, list[Job]]:
        """Start the passes, and return their output. It is ready when all the jobs have been waited for.

        `into` is where it goes: some of the images in a packed batch of one size.
        """
        decode, given = None, (images, passes)
        if isinstance(images, EncodedImages):
            window = passes[0]
            assert isinstance(window, Window)
            images, window, decode = cut_out(images, window, partial(self._buffers.take, dtype=torch.uint8))
            passes = window, *passes[1:]
        held, out = stages(images, passes, self._buffers.take, into)
        loops = [self._fused_kernel(stage) if self._fused else None for stage in held]
        if into is not None and (not all(loops) or any(map(_narrows, held))):  # Torch ops fill whole spans.
            packed, jobs = self.launch(*given)
            for job in jobs:
                job.wait()
            rows = packed.data.view(len(packed), -1)
            into.data.view(-1, rows.shape[1])[torch.from_numpy(into.offsets // rows.shape[1])] = rows
            return into, []
        if self._stands_in and into is None:
            loops = [loop and self._or_stand_in(loop, stage) for loop, stage in zip(loops, held, strict=True)]
        kernels = [loop or partial(run_torch_ops, stage) for loop, stage in zip(loops, held, strict=True)]
        count, parts = len(images), sum(stage.out.data.numel() for stage in held) // _SMALLEST_PART
        together = max(1, _TOGETHER * count // max(1, out.data.numel())) if len(held) > 1 else count
        if decode:
            parts += DECODING_COST * images.data.numel() // _SMALLEST_PART
        if not all(loops):  # Torch has threads of its own.
            parts, together = 1, count
        return out, self.share(partial(_run, decode, kernels, held, together), count, parts)

    def _or_stand_in(self, loop: RangeKernel, stage: Stage) -> RangeKernel:
        if self.rehearses:
            return partial(background.or_else, lambda *span: None, loop)
        if not can_stand_in(stage):
            return loop
        return partial(background.or_else, partial(stand_in, stage, run_torch_ops, loop), loop)

    def _fused_kernel(self, stage: Stage) -> RangeKernel | None:
        source, window, out, _ = stage
        if isinstance(window, InPlaceOp):
            return kernel_set.prepare_inplace(source, window)
        kernel, wide = (
            kernel_set.prepare_window(source, window, out),
            window.before_narrowing(source.data.dtype),
        )
        if kernel is not None or wide is None:
            return kernel
        # Numba has no 16-bit floats. A byte finds its own in a table, but a float needs torch's cast.
        floats = self.allocate(wide.size, source.channels, wide.dtype, wide.planar)
        kernel = kernel_set.prepare_window(source, wide, floats)
        return kernel and partial(_run_and_narrow, kernel, floats, window.finish[-1], out)

    def share(self, work: RangeKernel, count: int, parts: int) -> list[Job]:
        """Start `work(first, last)` on up to `parts` ranges that together make up `range(count)`."""
        if self._thread_pool is None:
            work(0, count)
            return []
        parts = max(1, min(parts, 2 * self._cores, count))
        edges = [count * part // parts for part in range(parts + 1)]
        return [self._thread_pool.submit(partial(work, *span)) for span in pairwise(edges)]

    def stop(self) -> None:
        """End the threads. Unfinished work is done by whoever waits for it."""
        if self._thread_pool is not None:
            self._thread_pool.stop()


def torch_kernel(stage: Stage, params: ParamBuffer, most: int | None = None) -> Kernel:
    source, work, out, each = stage
    if isinstance(work, InPlaceOp):
        return prepare_inplace(source, work, params, most)
    return prepare_window(source, work, out, params, most and most * each)


def _narrows(stage: Stage) -> bool:
    work = stage.work
    return not isinstance(work, InPlaceOp) and work.before_narrowing(stage.source.data.dtype) is not None


def _run(
    decode: RangeKernel | None,
    kernels: list[RangeKernel],
    held: list[Stage],
    together: int,
    first: int,
    last: int,
) -> None:
    if decode:
        decode(first, last)
    # `held` keeps the buffers out of the pool until the last write, even if the batch was abandoned.
    for start in range(first, last, together):
        end = min(start + together, last)
        for kernel, stage in zip(kernels, held, strict=True):
            kernel(start * stage.each, end * stage.each)


def run_torch_ops(stage: Stage, *span: int) -> None:
    """Run a stage in torch ops on the CPU. A `span` is always the whole batch."""
    params = ParamBuffer()
    kernel = torch_kernel(stage, params)
    params.data = params.pack(torch.empty(params.nbytes, dtype=torch.uint8, device="cpu"))
    kernel(stage.source.data, stage.out.data)


@torch.inference_mode()
def _run_and_narrow(
    kernel: RangeKernel, floats: Images, narrow: Pointwise | Normalize, out: Images, first: int, last: int
) -> None:
    kernel(first, last)
    span = slice(int(out.offsets[first]), out.part(slice(first, last)).end)
    values = floats.data[span]
    out.data[span].copy_(values if out.data.is_floating_point() else narrow(values))
