"""Copies just the pixels that a window reads into one buffer, for an upload."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from .cpu import gather
from .primitives import Border, Filter, Images, Window

#: Whole images copy faster than rows do, so a cut has to save at least this share of the bytes.
_WORTH_CUTTING = 0.25


def cut_out(
    source: Images, window: Window, allocate: Callable[[int], torch.Tensor]
) -> tuple[Images, Window, Callable[[int, int], None]]:
    """Return the boxes (in bytes from `allocate`), their window, and a function that copies some of them."""
    geometry = window.geometry
    start, extent, _, origin, step, size = geometry
    skipped = 0 * start
    # A filter looks at its whole box, and a mirror may look anywhere in it.
    if window.filter == Filter.NONE and window.border < Border.REFLECT:
        end = origin + step * (size - 1)
        last = np.maximum(extent - 1, 0)
        skipped = np.minimum(origin, end).clip(0, last)
        extent = np.minimum(np.maximum(origin, end).clip(skipped, last) - skipped + 1, extent)
    if (extent[0] @ extent[1]) < (1 - _WORTH_CUTTING) * (source.sizes[0] @ source.sizes[1]):
        corners, geometry = start + skipped, geometry.copy()
        geometry[0], geometry[1], geometry[3] = 0, extent, origin - skipped
        if window.filter == Filter.NONE:
            geometry[2] = extent
    else:
        corners, extent = 0 * start, source.sizes
    dtype = source.data.dtype
    data = allocate(int(extent[0] @ extent[1]) * source.channels * dtype.itemsize).view(dtype)
    boxes = Images.packed(extent, source.channels, source.planar, dtype, lambda *_: data)
    copy = partial(
        gather.copy_boxes,
        source.data.view(torch.uint8).numpy(),
        np.array((source.offsets * dtype.itemsize, *source.sizes, *corners, *extent)),
        source.planes,
        source.pixel_stride * dtype.itemsize,
        boxes.data.view(torch.uint8).numpy(),
        boxes.offsets * dtype.itemsize,
    )
    return boxes, window._replace(geometry=geometry), copy
