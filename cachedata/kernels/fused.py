"""The CPU kernel set: fits a window to the numba loops."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch

from . import loops, simd
from .primitives import Convert, Fill, Filter, Finish, Images, Normalize, Window, finished

# The loops only move dtypes that numba lacks (float16, bfloat16), so any type of the same size will do.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.int64}
# v1 divides by 255. A byte times the first 16 bits of 1/255 is exact, so adding the rest
# rounds just as the division does.
_HIGH = 0x8080 / 2**23
_SCALES = {"v1": (_HIGH, 1 / 255 - _HIGH), "v2": (1 / 255, 0), "none": (1, 0)}


def prepare(source: Images, window: Window, out: Images) -> Callable[[int, int], None] | None:
    """A function that fills in a range of `out`'s samples, or None if the loops cannot do this window."""
    planes, lanes = (source.channels, 1) if source.planar else (1, source.channels)
    if source.data.dtype not in (torch.uint8, torch.float32) or lanes > simd.MAX_LANES:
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
        planes,
        (0,) * lanes,
        window.geometry,
        int(window.filter),
        int(window.border),
        _colour(window.fill) if window.fill else np.empty(0, target.dtype),
        *finish,
        target,
        out.offsets,
        out.planar,
    )


@lru_cache(maxsize=64)
def _finish(finish: Finish, dtype: torch.dtype, channels: int) -> tuple[np.ndarray | None, ...] | None:
    """The loops' `formula` and `table`. Either gives torchvision's result bit for bit."""
    if not finish:
        return None, None
    formula = _formula(finish, dtype, channels)
    if formula is not None:
        return formula, None
    if dtype != torch.uint8:
        return None
    levels = torch.arange(256, dtype=torch.uint8, device="cpu").expand(1, channels, 1, 256)
    return None, _bits(finished(levels, finish).reshape(channels, 256).contiguous())


def _formula(finish: Finish, dtype: torch.dtype, channels: int) -> np.ndarray | None:
    """Each channel's terms in `(x * high + x * low - mean) / std`, which vectorizes as no table does."""
    terms = np.tile(np.array([1, 0, 0, 1], np.float32), (channels, 1))
    first, *rest = finish
    if dtype == torch.uint8 and isinstance(first, Convert) and first.dtype == torch.float32:
        terms[:, :2] = _SCALES[first.scaling]
    else:
        rest.insert(0, first)
    if rest and isinstance(normalize := rest[0], Normalize):
        terms[:, 2], terms[:, 3] = normalize.mean, normalize.std
        del rest[0]
    return None if rest else terms


@lru_cache(maxsize=64)
def _colour(fill: Fill) -> np.ndarray:
    return _bits(fill.colour())


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_BITS[tensor.element_size()]).numpy()
