"""Resampling for the torch kernel set.

Each pass is one `embedding_bag`: a weighted sum of chosen rows. A matrix product would do the same with far
more work, and in a precision that the caller's autocast and TF32 settings could change.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from ..param_buffer import ParamBuffer
from ..primitives import SUPPORTS, Filter, Images, Window
from ..taps import TABULATED, tabulated


def resampler(
    source: Images, window: Window, params: ParamBuffer
) -> Callable[[torch.Tensor], tuple[torch.Tensor, None]]:
    """Return a function from the flat source to NCHW, padded to the largest output."""
    count, planes, pixel_stride, dtype = len(source), source.planes, source.pixel_stride, source.data.dtype
    exact = torch.promote_types(dtype, torch.float32)
    (height, width), widest = window.size.max(axis=1).tolist(), int(window.extent[1].max())
    starts, firsts = _box_rows(source, window)
    read_rows = _row_reader(starts, widest * pixel_stride, params)
    first_rows = params.add(firsts.reshape(count, planes, 1, 1))
    first_columns = params.add(widest * np.arange(count).reshape(count, 1, 1, 1))
    taps, (down, across) = (_tabulated_taps if window.filter in TABULATED else _taps)(window, exact, params)

    def resample(data: torch.Tensor) -> tuple[torch.Tensor, None]:
        pixels, weights = taps()

        def blend(rows: torch.Tensor, firsts: int, axis: int, outputs: int, most: int) -> torch.Tensor:
            indices, shares = (
                t.narrow(0, axis, 1).narrow(2, 0, outputs).narrow(3, 0, most) for t in (pixels, weights)
            )
            chosen = params[firsts] + indices.transpose(0, 1)
            shares = shares.transpose(0, 1).expand_as(chosen).reshape(-1, most)
            return embedding_bag(chosen.reshape(-1, most), rows, mode="sum", per_sample_weights=shares)

        tall = blend(read_rows(data).to(exact), first_rows, 0, height, down)
        tall = tall.view(count, planes, height, widest, pixel_stride).permute(0, 3, 1, 4, 2)
        batch = blend(tall.reshape(count * widest, -1), first_columns, 1, width, across)
        batch = batch.view(count, width, -1, height).permute(0, 2, 3, 1)
        if dtype == torch.uint8:
            batch = (batch if window.filter == Filter.BILINEAR else batch.clamp_(0, 255)).add_(0.5)
        return batch.to(dtype, memory_format=torch.contiguous_format), None

    return resample


def _box_rows(source: Images, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return where each row of the boxes starts, and the number of the first row of each box's planes."""
    top, left = window.geometry[0]
    strides = source.sizes[1] * source.pixel_stride
    corners = (source.offsets + top * strides + left * source.pixel_stride)[:, None] + source.plane_offsets()
    heights, strides = window.extent[0].repeat(source.planes), strides.repeat(source.planes)
    firsts = heights.cumsum() - heights
    origins = (corners.ravel() - firsts * strides).repeat(heights)
    return origins + np.arange(heights.sum()) * strides.repeat(heights), firsts


def _row_reader(
    starts: np.ndarray, length: int, params: ParamBuffer
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a reader of rows of one length. What follows a shorter row is rubbish that no tap touches."""
    offset, end = params.add(starts), int(starts.max()) + length

    def read(data: torch.Tensor) -> torch.Tensor:
        if end <= len(data):
            return data.unfold(0, length, 1)[params[offset]]
        indices = params[offset].unsqueeze(1) + torch.arange(length, device=data.device)
        return data[indices.clamp_(max=len(data) - 1)]

    return read


def _taps(
    window: Window, dtype: torch.dtype, params: ParamBuffer
) -> tuple[Callable[[], tuple[torch.Tensor, torch.Tensor]], list[int]]:
    """Return a function that makes source pixels and their weights, and the number of taps on each axis.

    Both are [2, batch, output, tap], and pixels count from the box's corner.
    Distances are whole numbers, in units of 1 / (2 * scaled) source pixels, so no device rounds them.
    """
    _, extent, scaled, origin, step, size = window.geometry
    unit = 2 * np.maximum(extent, scaled)
    reach = np.where(extent == scaled, scaled, unit * int(SUPPORTS[window.filter]))
    most = np.minimum(-(-reach // scaled), extent).max(axis=1).tolist()
    first_centre, pixel = (2 * origin + 1) * extent + scaled, 2 * scaled
    # For the first output: what gives its first tap, what gives its last, and its distance from pixel 0.
    firsts = params.add((first_centre - np.array((reach, pixel - reach, pixel)))[..., None, None])
    numbers = params.add(
        np.array((2 * step * extent, size - 1, pixel, 0 * pixel, extent - 1))[..., None, None]
    )
    units = params.add(torch.from_numpy(unit[..., None, None]).to(dtype))
    outputs, taps = params.add(np.arange(size.max())[:, None]), params.add(np.arange(max(most)))
    ragged = (size != size.max()).any()

    def make() -> tuple[torch.Tensor, torch.Tensor]:
        apart, last_output, pixel, zero, last = params[numbers]
        marks = params[firsts].addcmul(
            apart, params[outputs].minimum(last_output) if ragged else params[outputs]
        )
        low, high = (marks[:2] // pixel).clamp_(zero, last)
        wanted = low + params[taps]
        distances = marks[2].addcmul(wanted, pixel, value=-1).abs_()
        if window.filter == Filter.BILINEAR:
            weights = params[units] - distances
        else:
            weights = _curve(distances / params[units], window.filter)
        weights *= wanted <= high
        return wanted.minimum(high), weights / weights.sum(dim=3, keepdim=True)

    return make, most


def _curve(x: torch.Tensor, filter: Filter) -> torch.Tensor:
    if filter == Filter.BICUBIC:
        return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    angle = x.clamp(min=1e-9) * np.pi
    taper = 0.54 + 0.46 * angle.cos() if filter == Filter.HAMMING else (angle / 3).sin() / angle
    return angle.sin() / angle * taper


def _tabulated_taps(
    window: Window, dtype: torch.dtype, params: ParamBuffer
) -> tuple[Callable[[], tuple[torch.Tensor, torch.Tensor]], list[int]]:
    """Do as `_taps` does, from the host's table."""
    table = tabulated(window)
    first, count = table[..., :1].astype(np.int64), table[..., 1:2].astype(np.int64)
    pixels = params.add(first + np.minimum(np.arange(table.shape[3] - 2), count - 1))
    weights = params.add(table[..., 2:])
    return lambda: (params[pixels], params[weights].to(dtype)), count.max(axis=(1, 2, 3)).tolist()
