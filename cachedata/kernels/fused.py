"""The CPU kernel set: fits a window to the numba loops."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch

from . import finishes, loops, simd
from .primitives import Fill, Filter, Finish, Images, Window

# The loops only move dtypes that numba lacks (float16, bfloat16), so any type of the same size will do.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.int64}


def prepare(source: Images, window: Window, out: Images) -> Callable[[int, int], None] | None:
    """A function that fills in a range of `out`'s samples, or None if the loops cannot do this window."""
    if source.data.dtype not in (torch.uint8, torch.float32) or source.lanes > simd.MAX_LANES:
        return None
    finish = _finish(window.finish, source.data.dtype, source.channels)
    if finish is None:
        return None
    target = _bits(out.data)
    return partial(
        loops.resample if window.filter >= Filter.BILINEAR else loops.gather,
        source.data.numpy(),
        np.ascontiguousarray(source.offsets),
        np.ascontiguousarray(source.sizes),
        source.planes,
        (0,) * source.lanes,
        window.geometry,
        int(window.filter),
        int(window.border),
        _colour(window.fill) if window.fill else np.empty(0, target.dtype),
        *finish,
        target,
        out.offsets,
        out.planar or out.channels == 1,
    )


@lru_cache(maxsize=64)
def _finish(finish: Finish, dtype: torch.dtype, channels: int) -> tuple[np.ndarray | None, ...] | None:
    """The loops' `formula` and `table`. A formula vectorizes as no table does."""
    if not finish:
        return None, None
    if (formula := finishes.formula(finish, dtype, channels)) is not None:
        return formula.numpy(), None
    return (None, _bits(finishes.table(finish, channels))) if dtype == torch.uint8 else None


@lru_cache(maxsize=64)
def _colour(fill: Fill) -> np.ndarray:
    return _bits(finishes.colour(fill))


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_BITS[tensor.element_size()]).numpy()
