"""The CPU kernel set: fits windows and in-place ops to the numba loops."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name

from .. import finishes, taps
from ..blends import Blend
from ..elastic import Elastic
from ..inplace_ops import Blur, BoxBlur, Colour, InPlaceOp, Interpolation, Lookup, Patch, Sharpen, Warp
from ..opencv_ops import ShiftHSV, WarpAffine
from ..primitives import Border, Fill, Filter, Finish, Images, Window
from . import (
    bicubic,
    blend,
    box_blur,
    colour,
    elastic,
    gather,
    interleave,
    lookup,
    opencv,
    patch,
    resample,
    simd,
    stencil,
    warp,
)

#: Does its work for the samples in `range(first, last)`.
RangeKernel = Callable[[int, int], None]

# The loops only move dtypes that numba lacks (float16, bfloat16), so any type of the same size will do.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.int64}
#: Outputs of more bytes than this will have left the CPU's caches before anyone reads them.
_STREAMED = 8 << 20
#: Whether to write those past the caches. A Skylake Xeon core does that at 60% of the speed of plain stores.
STREAMS = get_host_cpu_name() not in ("skylake-avx512", "cascadelake", "cooperlake")
_NONE = np.zeros(0, bool)


def prepare_window(source: Images, window: Window, out: Images) -> RangeKernel | None:
    """Return the kernel that fills in `out`, or None if the loops cannot do this window."""
    dtype = source.data.dtype
    if (dtype.is_floating_point and dtype != torch.float32) or source.pixel_stride > simd.MAX_INTERLEAVED:
        return None
    finish = _finish(window.finish, dtype, source.channels)
    if finish is None:
        return None
    target, planar, fill = _bits(out.data), out.planar or out.channels == 1, window.fill
    streams = STREAMS and finish[0] is not None and target.nbytes > _STREAMED
    offsets, sizes, geometry = map(np.ascontiguousarray, (source.offsets, source.sizes, window.geometry))
    if source.planes == 3 and not planar and dtype == torch.uint8 and _only_copies(window, sizes):
        return partial(interleave.interleave, _bits(source.data), offsets, sizes.prod(0), target, out.offsets)
    reading = _bits(source.data), offsets, sizes, source.planes, (0,) * source.pixel_stride, geometry
    if (
        streams
        and planar
        and window.border == Border.CONSTANT
        and fill is not None
        and (fill.dtype, fill.finish) == (dtype, window.finish)
        and not (window.size[1] % simd.WIDTH).any()
    ):
        border = _colour(fill._replace(finish=()))
        return partial(gather.gather_padded, *reading, border, finish[0], target, out.offsets)
    table = taps.tabulated(window) if window.filter in taps.TABULATED else np.empty((0,) * 4, np.float32)
    writing = *finish, target, out.offsets, planar, streams and window.border == Border.NONE
    general = partial(
        partial(resample.resample, table) if window.filter.blends else gather.gather,
        *reading,
        int(window.filter),
        int(window.border),
        _colour(fill) if fill else np.empty(0, target.dtype),
        *writing,
    )
    if not (quick := in_fixed_point(window, dtype)).any():
        return general
    one_axis = partial(bicubic.resample, *reading, *writing)
    return one_axis if quick.all() else partial(_either, quick, one_axis, general)


def _only_copies(window: Window, sizes: np.ndarray) -> bool:
    return not window.finish and np.array_equal(window.geometry, Window.copy_of(sizes, window.dtype).geometry)


def in_fixed_point(window: Window, dtype: torch.dtype) -> np.ndarray:
    """Return which samples `bicubic.resample` takes. It rounds in another way, so each decides for itself."""
    if window.filter != Filter.BICUBIC or dtype != torch.uint8:
        return _NONE
    return (window.geometry[1] == window.geometry[2]).any(axis=0)


def _either(chosen: np.ndarray, one: RangeKernel, other: RangeKernel, first: int, last: int) -> None:
    for sample in range(first, last):
        (one if chosen[sample] else other)(sample, sample + 1)


def prepare_inplace(images: Images, op: InPlaceOp) -> RangeKernel:
    data = (images.data.view(torch.uint8) if images.data.dtype == torch.bool else images.data).numpy()
    sizes = np.ascontiguousarray(images.sizes)
    where = data, images.offsets, sizes, images.channels, op.chosen
    if isinstance(op, BoxBlur):
        return partial(box_blur.box_blur, *where, np.ascontiguousarray(op.boxes()))
    if isinstance(op, Lookup):
        return partial(lookup.lookup, *where, np.array(op.numbers, np.uint8, order="C"))
    shared = *where, np.ascontiguousarray(op.numbers)
    if isinstance(op, Colour | Sharpen):
        loop = colour.colour if isinstance(op, Colour) else stencil.sharpen
        return partial(loop, *shared, int(op.backend), op.colours)
    if isinstance(op, Blur):
        return partial(stencil.blur, *shared)
    if isinstance(op, Patch):
        means = np.array(op.means, np.float64)
        return partial(patch.patch, *shared, means, float(op.sigma), op.adds, op.clips)
    if isinstance(op, ShiftHSV):
        return partial(opencv.shift_hsv, *shared)
    if isinstance(op, Blend):
        return partial(blend.blend, *shared)
    assert isinstance(op, Warp | WarpAffine | Elastic)
    fill = np.array(op.fill or (0,) * images.channels).astype(data.dtype)
    words = np.empty(0, np.uint32 if data.dtype == np.uint8 else data.dtype)
    if isinstance(op, Elastic):
        return partial(elastic.elastic, data, images.offsets, sizes, op, fill, words)
    if isinstance(op, WarpAffine):
        return partial(opencv.warp_affine, *shared, op.bilinear, int(op.border), fill, op.fixed_point, words)
    if op.interpolation == Interpolation.BICUBIC:
        return partial(bicubic.warp, *shared, fill)
    bilinear, has_fill = op.interpolation == Interpolation.BILINEAR, op.fill is not None
    return partial(
        warp.warp, *shared, bilinear, int(op.grid), op.fused, int(op.backend), fill, has_fill, words
    )


@lru_cache(maxsize=64)
def _finish(finish: Finish, dtype: torch.dtype, channels: int) -> tuple[np.ndarray | None, ...] | None:
    """Return the loops' `formula` and `table`. A formula vectorizes as no table does."""
    if not finish:
        return None, None
    if (formula := finishes.quick_formula(finish, dtype, channels)) is not None:
        return formula, None
    return (None, _bits(finishes.table(finish, channels))) if dtype == torch.uint8 else None


@lru_cache(maxsize=64)
def _colour(fill: Fill) -> np.ndarray:
    return _bits(finishes.colour(fill))


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_BITS[tensor.element_size()]).numpy()
