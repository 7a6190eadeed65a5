"""The torch kernel set: batched ops on any device. It covers every window, and is the reference.

Shapes are worked out on the host, and all numbers travel in a ParamBuffer. So a kernel neither waits for
the device nor copies to it, and its operations do not depend on the batch size.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from .. import finishes, taps
from ..param_buffer import Kernel, ParamBuffer
from ..primitives import Border, Filter, Images, Normalize, Window
from .resample import resampler

#: On the CPU, temporaries must be small enough for malloc to reuse them, or page faults take over.
_CPU_PIXELS = 1 << 19
#: How many times the mean side an image may have, and still be padded along with the others.
_OUTLIER = 3

#: Makes NCHW pixels from a flat source, padded to the largest output, and says which lie in the border.
_Reader = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor | None]]


def prepare_window(
    source: Images, window: Window, out: Images, params: ParamBuffer, most: int | None = None
) -> Kernel:
    """Return a window's kernel. It is given the memory of `source` and `out`, whose layouts are read here.

    It works on `most` images at a time. Left out, that is as many as suit the CPU.
    """
    finish = _finisher(window, source, params)
    fill = None if window.fill is None else params.add(finishes.colour(window.fill).view(-1, 1, 1))
    parts = [
        (_reader(source.part(members), window.part(members), params), writer(out, members, params))
        for members in groups(window, most)
    ]

    # Only inference mode may write both ordinary tensors and those that a caller made in inference mode.
    @torch.inference_mode()
    def run(data: torch.Tensor, target: torch.Tensor) -> None:
        for read, write in parts:
            pixels, outside = read(data)
            write(target, finish(pixels), None if fill is None else (outside, params[fill]))

    return run


def groups(window: Window, most: int | None) -> Iterator[np.ndarray]:
    """Yield groups of samples. Each is padded to its largest, so a huge photograph gets one of its own."""
    sides = np.maximum(window.size, window.extent if window.filter.blends else 0).max(axis=0)
    left = np.flatnonzero(window.size.all(axis=0))
    while len(left):
        fits = sides[left] <= _OUTLIER * sides[left].mean()
        members, left = left[fits], left[~fits]
        count = most or max(1, _CPU_PIXELS // int(sides[members].max()) ** 2)
        yield from np.split(members, range(count, len(members), count))


def gatherer(source: Images, window: Window, params: ParamBuffer) -> _Reader:
    """Return a reader for a window in which each output pixel is one source pixel, or the fill."""
    start, extent, _, origin, step, size = window.geometry
    height, width = size.max(axis=1).tolist()
    ragged = (size != size[:, :1]).any()
    strides = np.array((source.sizes[1], np.ones_like(source.offsets))) * source.pixel_stride
    corners = start * strides
    corners[0] += source.offsets
    numbers = params.add(
        np.array((origin, step, size - 1, 0 * step, extent - 1, corners, strides))[..., None]
    )
    counting = params.add(np.arange(max(height, width)))
    planes = params.add(source.plane_offsets()[..., None, None]) if source.planes > 1 else None
    locate = _locator(window, params)

    def read(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        origin, step, last_output, zero, last, corners, strides = params[numbers]
        indices = origin.addcmul(step, params[counting].minimum(last_output) if ragged else params[counting])
        inside = locate(indices).clamp(zero, last)
        rows, columns = _crossed(corners.addcmul(inside, strides), height, width)
        rows = rows if planes is None else rows + params[planes]
        pixels = data.unfold(0, source.pixel_stride, 1)[rows + columns].movedim(4, 2).flatten(1, 2)
        if window.fill is None:
            return pixels, None
        return pixels, torch.logical_or(*_crossed(inside != indices, height, width))

    return read


def _reader(source: Images, window: Window, params: ParamBuffer) -> _Reader:
    """Return a window's reader. Whole images of one size, one after another, are read where they are."""
    if window.filter.blends:
        return resampler(source, window, params)
    if (
        source.shape
        and window.fill is None
        and np.array_equal(window.geometry, Window.copy_of(source.sizes, window.dtype).geometry)
        and (np.diff(source.offsets) == math.prod(source.shape[1:])).all()
    ):
        span = slice(int(source.offsets[0]), source.end)
        return lambda data: (source.stacked(data[span]), None)
    return gatherer(source, window, params)


def _crossed(axes: torch.Tensor, height: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Split [2, batch, pixel] into rows and columns that broadcast to NCHW."""
    rows, columns = axes
    return rows.narrow(1, 0, height).view(-1, 1, height, 1), columns.narrow(1, 0, width).view(-1, 1, 1, width)


def _locator(window: Window, params: ParamBuffer) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function from indices in the scaled, padded box to indices in the box."""
    extent, scaled = window.geometry[1:3, :, :, None]
    if window.filter in taps.LISTED:
        nearest, last = params.add(taps.neighbours(window)), int(scaled.max()) - 1
        return lambda indices: params[nearest].gather(2, indices.clamp(0, last))
    if window.filter != Filter.NONE:
        ratio = params.add(torch.from_numpy(extent.astype(np.float32) / scaled.astype(np.float32)))
        centre = 0.5 if window.filter == Filter.NEAREST_EXACT else 0
        return lambda indices: ((indices.float() + centre) * params[ratio]).long()
    if window.border in (Border.REFLECT, Border.SYMMETRIC):
        repeats_edge = int(window.border == Border.SYMMETRIC)
        period = np.maximum(2 * (extent - 1 + repeats_edge), 1)
        periods, mirrors = params.add(period), params.add(period - repeats_edge)
        return lambda indices: (within := indices % params[periods]).minimum(params[mirrors] - within)
    return lambda indices: indices


def _finisher(window: Window, source: Images, params: ParamBuffer) -> Callable[[torch.Tensor], torch.Tensor]:
    if window.finish and source.data.dtype == torch.uint8:
        table = params.add(finishes.table(window.finish, source.channels).flatten())
        firsts = params.add(256 * np.arange(source.channels).reshape(-1, 1, 1))
        return lambda batch: params[table][batch + params[firsts]]
    terms, dtype = {}, source.data.dtype
    for index, operation in enumerate(window.finish):
        if isinstance(operation, Normalize):
            terms[index] = params.add(operation.terms(dtype))
        else:
            dtype = operation.dtype

    def finish(batch: torch.Tensor) -> torch.Tensor:
        for index, operation in enumerate(window.finish):
            batch = Normalize.apply(batch, params[terms[index]]) if index in terms else operation(batch)
        return batch

    return finish


def writer(out: Images, members: np.ndarray, params: ParamBuffer) -> Callable[..., None]:
    shape, adjacent = out.shape, members[-1] - members[0] == len(members) - 1
    if shape is None:
        scatter = _scatterer(out.part(members), params)
    elif not adjacent:
        chosen = params.add(members)

    def write(target: torch.Tensor, batch: torch.Tensor, border: tuple[torch.Tensor, ...] | None) -> None:
        if shape and adjacent:
            whole = out.stacked(target).narrow(0, int(members[0]), len(members))
            if border is None:
                whole.copy_(batch)
            else:
                torch.where(border[0], border[1], batch, out=whole)
            return
        batch = batch if border is None else torch.where(border[0], border[1], batch)
        if shape:
            out.stacked(target).index_put_((params[chosen],), batch)
        else:
            scatter(target, batch)

    return write


def _scatterer(out: Images, params: ParamBuffer) -> Callable[[torch.Tensor, torch.Tensor], None]:
    # The padding repeats each image's last row and column, so it may safely land on them again.
    heights, widths = out.sizes
    firsts = out.offsets[:, None] + (out.plane_offsets() if out.planar else np.arange(out.channels))
    y, x = (np.minimum(np.arange(sides.max()), sides[:, None] - 1) for sides in (heights, widths))
    rows = params.add((firsts[:, :, None] + (y * widths[:, None] * out.pixel_stride)[:, None])[..., None])
    columns = params.add(x[:, None, None] * out.pixel_stride)

    def scatter(target: torch.Tensor, batch: torch.Tensor) -> None:
        target.index_put_((params[rows] + params[columns],), batch)

    return scatter
