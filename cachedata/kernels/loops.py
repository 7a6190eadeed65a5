"""The numba loops for windows: they read straight from the store and write straight into the batch.

Like all the loops, they release the GIL, are serial, and run from plain threads: numba's own thread pools do
not survive a fork.

Conventions:
- An image is `planes` planes of `len(lanes)` interleaved channels: one plane for HWC, one lane for CHW.
  `lanes` is a tuple only so that its length is a constant at compile time.
- Inner loops index with unsigned numbers. Signed ones bring a wraparound check that stops vectorization.
- At most one of `formula` and `table` is not None; numba compiles just that branch.
"""

from typing import Any

import numpy as np
from numba import float32
from numba import uint64 as u

from . import simd
from .jit import Array, allocating, contracted, entry_point, exact, inlined
from .primitives import Border, Filter
from .simd import MAX_LANES, PIXELS

Lanes = tuple[int, ...]

#: Outputs of more bytes than this will have left the CPU's caches before anyone reads them.
_STREAMED = 8 << 20
_CACHE_LINE = 64


@entry_point
def gather(
    source: Array, offsets: Array, sizes: Array, planes: int, lanes: Lanes,
    geometry: Array, filter: int, border: int, fill: Array, formula: Any, table: Any,
    out: Array, out_offsets: Array, planar: bool, first: int, last: int,
) -> None:  # fmt: skip
    """Windows in which each output pixel is one source pixel, or the fill."""
    n = len(lanes)
    tallest, widest = geometry[5, 0, first:last].max(), geometry[5, 1, first:last].max()
    rows, columns = np.empty(tallest, np.int64), np.empty(widest, np.int64)
    line = np.empty(widest * n, source.dtype)
    in_place = filter == Filter.NONE and (border == Border.NONE or border == Border.CONSTANT)
    streams = border == Border.NONE and out.nbytes > _STREAMED
    copies = filter == Filter.NONE and border == Border.NONE and (formula is None or n == 1)
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        if height == 0 or width == 0:
            continue
        ahead = offsets[min(b + 1, last - 1)]
        _locate(rows, geometry, 0, b, filter, border)
        left, right = _locate(columns, geometry, 1, b, filter, border)
        step, area, small = geometry[4, 1, b], height * width, stride * source.itemsize <= 2 * _CACHE_LINE
        # Whole rows, in order, are one long row. Streaming would read that once for each channel.
        if copies and not small and width == sizes[1, b] and step == geometry[4, 0, b] == 1:
            height, width, right = 1, area, area
        for plane in range(planes):
            base = offsets[b] + plane * sizes[0, b] * stride
            for y in range(height):
                # Small images are over before the CPU's own prefetcher has found them.
                if small:
                    simd.prefetch(source, ahead)
                    simd.prefetch(source, ahead + _CACHE_LINE // source.itemsize)
                    ahead += stride
                row = base + rows[y] * stride
                if not in_place:
                    _pick_pixels(source, row, columns, width, lanes, line)
                    values, at, direction, x, count = line, 0, 1, 0, width
                elif rows[y] >= 0 and left < right:
                    values, at, direction, x, count = (
                        source,
                        row + columns[left] * n,
                        step,
                        left,
                        right - left,
                    )
                else:
                    continue
                _finish(
                    values, at, direction, count, source, lanes, plane, planes, formula, table,
                    out, out_offsets[b], area, y * width + x, planar, streams,
                )  # fmt: skip
        if border == Border.CONSTANT:
            _paint_border(out, out_offsets[b], rows, height, width, left, right, fill, planar)
    simd.fence()


@entry_point
def resample(
    source: Array, offsets: Array, sizes: Array, planes: int, lanes: Lanes,
    geometry: Array, filter: int, border: int, fill: Array, formula: Any, table: Any,
    out: Array, out_offsets: Array, planar: bool, first: int, last: int,
) -> None:  # fmt: skip
    """Bilinear and bicubic windows, a row at a time: down the columns, then along the row."""
    n = len(lanes)
    whole_numbers = source.itemsize == 1
    tall = np.zeros(geometry[1, 1, first:last].max() * n + MAX_LANES, np.float32)
    line = np.zeros(geometry[5, 1, first:last].max() * n + MAX_LANES, np.float32)
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        row_starts, row_counts, row_weights = _taps(geometry, 0, b, filter, False)
        # Taps of weight zero are harmless unless the pixels can be NaN.
        starts, counts, weights = _taps(geometry, 1, b, filter, whole_numbers)
        for plane in range(planes):
            corner = offsets[b] + (plane * sizes[0, b] + geometry[0, 0, b]) * stride + geometry[0, 1, b] * n
            for y in range(height):
                row = corner + row_starts[y] * stride
                _blend_rows(source, row, stride, row_weights, y, row_counts[y], tall, geometry[1, 1, b] * n)
                _blend_columns(tall, starts, counts, weights, whole_numbers, lanes, line)
                if whole_numbers:
                    for i in range(u(width * n)):
                        line[i] = np.floor(min(max(line[i], float32(0)), float32(255)) + float32(0.5))
                _finish(
                    line, 0, 1, width, source, lanes, plane, planes, formula, table,
                    out, out_offsets[b], height * width, y * width, planar, out.nbytes > _STREAMED,
                )  # fmt: skip
    simd.fence()


@entry_point
def copy_boxes(
    source: Array,
    boxes: Array,
    planes: int,
    pixel: int,
    out: Array,
    out_offsets: Array,
    first: int,
    last: int,
) -> None:
    """All in bytes. The rows of `boxes` are an image's offset and size, then its box's corner and size."""
    for b in range(first, last):
        offset, image_height, image_width, top, left, height, width = boxes[:, b]
        stride, to = image_width * pixel, out_offsets[b]
        runs, length = (1, height * stride) if width == image_width else (height, width * pixel)
        for plane in range(planes):
            at = offset + (plane * image_height + top) * stride + left * pixel
            for _ in range(runs):
                for i in range(u(length)):
                    out[u(to) + i] = source[u(at) + i]
                at, to = at + stride, to + length


@inlined
def _finish(
    values: Array, at: int, step: int, count: int, source: Array, lanes: Lanes, plane: int, planes: int,
    formula: Any, table: Any, out: Array, to: int, area: int, pixel: int, planar: bool, streams: bool,
) -> None:  # fmt: skip
    """Writes `count` interleaved pixels, read in direction `step`, into the image at `to` from `pixel` on."""
    n = len(lanes)
    first, across, apart = (
        (to + plane * area + pixel, 1, area) if planar else (to + pixel * n * planes + plane, n * planes, 1)
    )
    if formula is not None:
        if count < PIXELS or (planes > 1 and not planar):
            for x in range(count):
                for c in range(n):
                    value, terms = float32(values[u(at + step * x * n + c)]), u(plane + c)
                    if source.itemsize == 1:
                        value = value * formula[terms, 0] + value * formula[terms, 1]
                    out[u(first + c * apart + x * across)] = (value - formula[terms, 2]) / formula[terms, 3]
        elif not planar:
            if step == 1:
                simd.interleave_forwards(out, values, formula, source, lanes, first, area, at, plane, count)
            else:
                simd.interleave_backwards(out, values, formula, source, lanes, first, area, at, plane, count)
        elif streams and (np.int64(out.ctypes.data) // 4 + first | area | count) % PIXELS == 0:
            if step == 1:
                simd.stream_forwards(out, values, formula, source, lanes, first, area, at, plane, count)
            else:
                simd.stream_backwards(out, values, formula, source, lanes, first, area, at, plane, count)
        elif step == 1:
            simd.finish_forwards(out, values, formula, source, lanes, first, area, at, plane, count)
        else:
            simd.finish_backwards(out, values, formula, source, lanes, first, area, at, plane, count)
    elif table is not None:
        for x in range(count):
            for c in range(n):
                level = u(values[u(at + step * x * n + c)])
                out[u(first + c * apart + x * across)] = table[u(plane + c), level]
    elif planar and step == 1:
        for x in range(u(count)):
            for c in range(n):
                out[u(first + c * area) + x] = values[u(at + c) + x * u(n)]
    elif planes == 1 and step == 1:
        for i in range(u(count * n)):
            out[u(first) + i] = values[u(at) + i]
    else:
        for x in range(count):
            for c in range(n):
                out[u(first + c * apart + x * across)] = values[u(at + step * x * n + c)]


@exact
def _locate(places: Array, geometry: Array, axis: int, b: int, filter: int, border: int) -> tuple[int, int]:
    """Finds each output pixel's source along one axis (-1: the fill). Returns the run inside the box."""
    start, extent, scaled = geometry[0, axis, b], geometry[1, axis, b], geometry[2, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    if filter != Filter.NONE:
        _locate_nearest(places, start, extent, scaled, origin, step, size, filter)
        return 0, 0
    for i in range(size):
        p = origin + step * i
        if 0 <= p < extent:
            places[i] = start + p
        elif border == Border.CONSTANT:
            places[i] = -1
        elif border == Border.EDGE:
            places[i] = start + min(max(p, 0), extent - 1)
        else:
            period = 2 * extent if border == Border.SYMMETRIC else max(2 * extent - 2, 1)
            p %= period
            places[i] = start + min(p, period - p - (border == Border.SYMMETRIC))
    left = -origin if step == 1 else origin - extent + 1
    return min(max(left, 0), size), min(max(left + extent, 0), size)


@exact
def _locate_nearest(
    places: Array, start: int, extent: int, scaled: int, origin: int, step: int, size: int, filter: int
) -> None:
    ratio = extent / scaled
    single = float32(extent) / float32(scaled)
    running = ratio / 2  # PIL adds the ratio up, and its rounding errors decide ties.
    for p in range(scaled):
        if filter == Filter.NEAREST_PIL:
            nearest = int(running)
        elif filter == Filter.NEAREST_FLOOR:
            nearest = int(float32(p) * single)
        else:
            nearest = int(float32(p + 0.5) * single)
        running += ratio
        if 0 <= (p - origin) * step < size:
            places[(p - origin) * step] = start + min(nearest, extent - 1)


@exact
def _pick_pixels(source: Array, row: int, columns: Array, width: int, lanes: Lanes, line: Array) -> None:
    n = len(lanes)
    for x in range(u(width)):
        at = u(row + columns[x] * n)
        for c in range(n):
            line[x * u(n) + u(c)] = source[at + u(c)]


@exact
def _paint_border(
    out: Array,
    at: int,
    rows: Array,
    height: int,
    width: int,
    left: int,
    right: int,
    fill: Array,
    planar: bool,
) -> None:
    n = len(fill)
    step, apart = (1, height * width) if planar else (n, 1)
    for c in range(n):
        colour, corner = fill[c], u(at + c * apart)
        for y in range(height):
            if rows[y] < 0:
                for x in range(u(y * width), u(y * width + width)):
                    out[corner + x * u(step)] = colour
        for begin, end in ((0, left), (right, width)):
            if end - begin <= PIXELS:  # A thin strip is quicker to paint downwards.
                for x in range(u(begin), u(end)):
                    for y in range(u(height)):
                        out[corner + (y * u(width) + x) * u(step)] = colour
            else:
                for y in range(u(height)):
                    for x in range(u(begin), u(end)):
                        out[corner + (y * u(width) + x) * u(step)] = colour


@allocating
def _taps(geometry: Array, axis: int, b: int, filter: int, padded: bool) -> tuple[Array, Array, Array]:
    """For each output pixel along one axis: its first source pixel, how many it blends, and their weights.

    With `padded`, the whole row of weights can be applied without leaving the box.
    """
    extent, scaled = geometry[1, axis, b], geometry[2, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    ratio = extent / scaled
    stretch = max(ratio, 1.0)
    reach = 0.5 if extent == scaled else stretch * (2 if filter == Filter.BICUBIC else 1)
    most = min(int(np.ceil(2 * reach)), extent)
    starts, counts = np.empty(size, np.int64), np.empty(size, np.int64)
    weights = np.zeros((size, most), np.float32)
    for i in range(size):
        centre = (origin + step * i + 0.5) * ratio
        low = max(int(centre - reach + 0.5), 0)
        high = min(int(centre + reach + 0.5), extent, low + most)
        start = min(low, extent - most) if padded else low
        starts[i], counts[i] = start, high - start
        total = 0.0
        for p in range(low, high):
            x = abs(p + 0.5 - centre) / stretch
            if filter == Filter.BILINEAR:
                weight = max(1 - x, 0.0)
            elif x < 1:
                weight = (1.5 * x - 2.5) * x * x + 1
            else:
                weight = min(((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
            weights[i, p - start] = weight
            total += weight
        for k in range(most):
            weights[i, k] *= float32(1 / total)
    return starts, counts, weights


@contracted
def _blend_rows(
    source: Array, row: int, stride: int, weights: Array, y: int, taps: int, line: Array, count: int
) -> None:
    """Two rows at a time, which halves the trips through `line`."""
    for k in range(0, taps, 2):
        upper, upper_weight = u(row + k * stride), weights[y, k]
        lower, lower_weight = (upper + u(stride), weights[y, k + 1]) if k + 1 < taps else (upper, float32(0))
        if k == 0:
            for i in range(u(count)):
                line[i] = upper_weight * float32(source[upper + i]) + lower_weight * float32(
                    source[lower + i]
                )
        elif k + 1 < taps:
            for i in range(u(count)):
                line[i] += upper_weight * float32(source[upper + i]) + lower_weight * float32(
                    source[lower + i]
                )
        else:
            for i in range(u(count)):
                line[i] += upper_weight * float32(source[upper + i])


@exact
def _blend_columns(
    tall: Array, starts: Array, counts: Array, weights: Array, padded: bool, lanes: Lanes, line: Array
) -> None:
    n, most = len(lanes), weights.shape[1]
    # A constant number of taps lets the compiler unroll them. Scales up to 2 need no more than 4.
    if padded and most == 2:
        for x in range(len(starts)):
            simd.blend(line, tall, weights, x * n, starts[u(x)] * n, n, x * 2, 2)
    elif padded and most == 3:
        for x in range(len(starts)):
            simd.blend(line, tall, weights, x * n, starts[u(x)] * n, n, x * 3, 3)
    elif padded and most == 4:
        for x in range(len(starts)):
            simd.blend(line, tall, weights, x * n, starts[u(x)] * n, n, x * 4, 4)
    else:
        for x in range(len(starts)):
            simd.blend(line, tall, weights, x * n, starts[u(x)] * n, n, x * most, counts[u(x)])
