"""Fits a window to the fused CUDA kernel in windows.cu, which does in one launch what takes torch dozens."""

from collections.abc import Callable, Sequence

import torch

from . import finishes
from .cargo import Cargo, Kernel
from .primitives import Convert, Filter, Images, Window

THREADS = 256
ENTRIES = {torch.uint8: "from_uint8", torch.float32: "from_float32"}
_PIXELS_PER_THREAD = 4
_MOST_CHANNELS = 4
_FILTERS = Filter.NONE, Filter.BILINEAR, Filter.BICUBIC

#: Starts an entry point with so many blocks, and the fields of its `Arguments`.
Launcher = Callable[[str, int, Sequence[int]], None]


def prepare(source: Images, window: Window, out: Images, cargo: Cargo, launch: Launcher) -> Kernel | None:
    """As `torch_ops.prepare`, but None for a window that the kernel cannot do."""
    if source.data.dtype not in ENTRIES or source.channels > _MOST_CHANNELS or window.filter not in _FILTERS:
        return None
    finish = _finish(window, source)
    if finish is None:
        return None
    tickets = [
        *map(cargo.add, (window.geometry, source.offsets, source.sizes, out.offsets)),
        cargo.add(finish),
    ]
    tickets.append(cargo.add(finishes.colour(window.fill)) if window.fill else 0)
    # Blocks follow the mean size, and loop over a larger image: one outlier must not multiply them.
    count, entry = len(source), ENTRIES[source.data.dtype]
    blocks = max(1, -(-out.end // (count * out.channels * THREADS * _PIXELS_PER_THREAD)))
    settings = (
        *(count, blocks, source.channels, source.planar, out.planar, window.filter, window.border),
        *(window.dtype.itemsize, window.dtype == torch.bfloat16),
    )

    def run(data: torch.Tensor, target: torch.Tensor) -> None:
        base = cargo.data.data_ptr()
        launch(
            entry,
            count * blocks,
            [data.data_ptr(), target.data_ptr(), *(base + t for t in tickets), *settings],
        )

    return run


def _finish(window: Window, source: Images) -> torch.Tensor | None:
    finish = window.finish
    if source.data.dtype == torch.uint8:
        return finishes.table(finish, source.channels)
    if finish and isinstance(finish[-1], Convert) and window.dtype.itemsize == 2:
        finish = finish[:-1]  # The kernel rounds to the output's type anyway.
    return finishes.formula(finish, torch.float32, source.channels)
