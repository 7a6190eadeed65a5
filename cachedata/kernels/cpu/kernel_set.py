"""The CPU kernel set: fits windows and edits to the numba loops."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name

from .. import finishes
from ..inplace_ops import Blur, Colour, InPlaceOp, Interpolation, Patch, Sharpen, Warp
from ..primitives import Border, Fill, Filter, Finish, Images, Window
from . import bicubic as loops_bicubic
from . import colour as loops_colour
from . import gather as loops_gather
from . import patch as loops_patch
from . import resample as loops_resample
from . import simd
from . import stencil as loops_stencil
from . import warp as loops_warp

# The loops only move dtypes that numba lacks (float16, bfloat16), so any type of the same size will do.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.int64}
#: Outputs of more bytes than this will have left the CPU's caches before anyone reads them.
_STREAMED = 8 << 20
#: Whether to write those past the caches. A Skylake Xeon core does that at 60% of the speed of plain stores.
STREAMS = get_host_cpu_name() not in ("skylake-avx512", "cascadelake", "cooperlake")


def prepare(source: Images, window: Window, out: Images) -> Callable[[int, int], None] | None:
    """A function that fills in a range of `out`'s samples, or None if the loops cannot do this window."""
    dtype = source.data.dtype
    if (dtype.is_floating_point and dtype != torch.float32) or source.lanes > simd.MAX_LANES:
        return None
    finish = _finish(window.finish, dtype, source.channels)
    if finish is None:
        return None
    target, planar, fill = _bits(out.data), out.planar or out.channels == 1, window.fill
    streams = STREAMS and finish[0] is not None and target.nbytes > _STREAMED
    offsets, sizes, geometry = map(np.ascontiguousarray, (source.offsets, source.sizes, window.geometry))
    reading = _bits(source.data), offsets, sizes, source.planes, (0,) * source.lanes, geometry
    if (
        streams
        and planar
        and window.border == Border.CONSTANT
        and fill is not None
        and (fill.dtype, fill.finish) == (dtype, window.finish)
        and not (window.size[1] % simd.WIDTH).any()
    ):
        colour = _colour(fill._replace(finish=()))
        return partial(loops_gather.gather_padded, *reading, colour, finish[0], target, out.offsets)
    return partial(
        loops_resample.resample if window.filter >= Filter.BILINEAR else loops_gather.gather,
        *reading,
        int(window.filter),
        int(window.border),
        _colour(fill) if fill else np.empty(0, target.dtype),
        *finish,
        target,
        out.offsets,
        planar,
        streams and window.border == Border.NONE,
    )


def prepare_edit(images: Images, edit: InPlaceOp) -> Callable[[int, int], None]:
    data, sizes = (
        (images.data.view(torch.uint8) if images.data.dtype == torch.bool else images.data).numpy(),
        np.ascontiguousarray(images.sizes),
    )
    shared = data, images.offsets, sizes, images.channels, edit.chosen, np.ascontiguousarray(edit.numbers)
    if isinstance(edit, Colour | Sharpen):
        loop = loops_colour.colour if isinstance(edit, Colour) else loops_stencil.sharpen
        return partial(loop, *shared, int(edit.backend), edit.colours)
    if isinstance(edit, Blur):
        return partial(loops_stencil.blur, *shared)
    if isinstance(edit, Patch):
        means = np.array(edit.means, np.float64)
        return partial(loops_patch.patch, *shared, means, float(edit.sigma), edit.adds, edit.clips)
    assert isinstance(edit, Warp)
    fill = np.array(edit.fill or (0,) * images.channels).astype(data.dtype)
    if edit.interpolation == Interpolation.BICUBIC:
        return partial(loops_bicubic.warp, *shared, fill)
    words = np.empty(0, np.uint32 if data.dtype == np.uint8 else data.dtype)
    settings = (
        edit.interpolation == Interpolation.BILINEAR,
        int(edit.grid),
        edit.fused,
        int(edit.backend),
        fill,
        edit.fill is not None,
        words,
    )
    return partial(loops_warp.warp, *shared, *settings)


@lru_cache(maxsize=64)
def _finish(finish: Finish, dtype: torch.dtype, channels: int) -> tuple[np.ndarray | None, ...] | None:
    """The loops' `formula` and `table`. A formula vectorizes as no table does."""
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
