"""Copies or decodes just the pixels that a window reads into one buffer, for an upload or for the loops."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from .cpu import gather
from .cpu.kernel_set import RangeKernel
from .primitives import Border, Filter, Images, Window

#: Whole images copy faster than rows do, so a cut has to save at least this share of the bytes.
_WORTH_CUTTING = 0.25
#: A byte takes about so many times as long to decode as to copy.
DECODING_COST = 10


class EncodedImages(Images):
    """Images whose `data` no window can read until `cut_out` has decoded it."""

    def decoded(
        self, window: Window, allocate: Callable[[int], torch.Tensor]
    ) -> tuple[Images, Window, RangeKernel]:
        raise NotImplementedError


def cut_out(
    source: Images, window: Window, allocate: Callable[[int], torch.Tensor]
) -> tuple[Images, Window, RangeKernel]:
    """Return the boxes (in bytes from `allocate`), their window, and a function that fills some of them."""
    if isinstance(source, EncodedImages):
        return source.decoded(window, allocate)
    corners, extent, cut = boxes_of(window)
    if (extent[0] @ extent[1]) < (1 - _WORTH_CUTTING) * (source.sizes[0] @ source.sizes[1]):
        window = cut
    else:
        corners, extent = 0 * corners, source.sizes
    dtype = source.data.dtype
    data = allocate(int(extent[0] @ extent[1]) * source.channels * dtype.itemsize).view(dtype)
    boxes = Images.packed(extent, source.channels, source.planar, dtype, lambda *_: data)
    return boxes, window, box_copier(source, corners, extent, boxes)


def boxes_of(window: Window) -> tuple[np.ndarray, np.ndarray, Window]:
    """Return the corners and sizes of the boxes that a window reads, and the window on just those."""
    geometry = window.geometry.copy()
    start, extent, _, origin, step, size = window.geometry
    skipped = 0 * start
    # A filter looks at its whole box, and a mirror may look anywhere in it.
    if window.filter == Filter.NONE and window.border < Border.REFLECT:
        end = origin + step * (size - 1)
        last = np.maximum(extent - 1, 0)
        skipped = np.minimum(origin, end).clip(0, last)
        extent = np.minimum(np.maximum(origin, end).clip(skipped, last) - skipped + 1, extent)
    geometry[0], geometry[1], geometry[3] = 0, extent, origin - skipped
    if window.filter == Filter.NONE:
        geometry[2] = extent
    return start + skipped, extent, window._replace(geometry=geometry)


def box_copier(source: Images, corners: np.ndarray, extent: np.ndarray, boxes: Images) -> RangeKernel:
    itemsize = source.data.dtype.itemsize
    return partial(
        gather.copy_boxes,
        source.data.view(torch.uint8).numpy(),
        np.array((source.offsets * itemsize, *source.sizes, *corners, *extent)),
        source.planes,
        source.pixel_stride * itemsize,
        boxes.data.view(torch.uint8).numpy(),
        boxes.offsets * itemsize,
    )
