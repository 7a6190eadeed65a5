"""Fits a window to the fused CUDA kernel in windows.cu, which does in one launch what takes torch dozens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import finishes
from .cargo import Cargo, Kernel
from .primitives import Filter, Images, Window
from .stages import Stage

THREADS = 128
_MOST_CHANNELS = 4
_FILTERS = Filter.NONE, Filter.BILINEAR, Filter.BICUBIC
#: The kernel counts within an image in 32 bits, and multiplies a source's side by an output's.
_LONGEST_SIDE = 20_000


class Settings(NamedTuple):
    """What the kernel is compiled for."""

    from_bytes: bool
    channels: int
    source_planar: bool
    filter: int
    border: int
    out_planar: bool
    out_bytes: int
    to_bfloat16: bool
    #: How many pixels of a column a thread makes. They share the column's taps.
    rows: int = 8


#: Starts the kernel with so many blocks, and the fields of its `Arguments`.
Launcher = Callable[[int, Sequence[int]], None]


def prepare(stage: Stage, cargo: Cargo, load: Callable[[Settings], Launcher | None]) -> Kernel | None:
    """As `torch_ops.prepare`, but None for an edit, and for a window that the kernel cannot do."""
    source, window, out, _ = stage
    if not isinstance(window, Window) or source.channels > _MOST_CHANNELS or window.filter not in _FILTERS:
        return None
    finish = _finish(window, source)
    if finish is None or max(source.sizes.max(), window.geometry[2::3].max()) > _LONGEST_SIDE:
        return None
    settings = Settings(
        *(source.data.dtype == torch.uint8, source.channels, source.planar, window.filter, window.border),
        *(out.planar, window.dtype.itemsize, window.dtype == torch.bfloat16),
    )
    if (launch := load(settings)) is None:
        return None
    tickets = [
        *map(cargo.add, (window.geometry, source.offsets, source.sizes, out.offsets)),
        cargo.add(finish),
    ]
    tickets.append(cargo.add(finishes.colour(window.fill)) if window.fill else 0)
    # Blocks follow the mean size, and loop over a larger image: one outlier must not multiply them.
    count = len(source)
    blocks = max(1, -(-out.end // (count * out.channels * THREADS * settings.rows)))

    def run(data: torch.Tensor, target: torch.Tensor) -> None:
        base = cargo.data.data_ptr()
        launch(
            count * blocks, [data.data_ptr(), target.data_ptr(), *(base + t for t in tickets), count, blocks]
        )

    return run


def _finish(window: Window, source: Images) -> torch.Tensor | None:
    if source.data.dtype == torch.uint8:
        return finishes.table(window.finish, source.channels)
    # The kernel rounds to 16 bits by itself.
    wide = window.dtype.is_floating_point and window.before_narrowing(source.data.dtype)
    return finishes.formula((wide or window).finish, source.data.dtype, source.channels)
