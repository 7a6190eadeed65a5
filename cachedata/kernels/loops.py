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
from .jit import Array, allocating, entry_point, exact, fma, holds_bytes, inlined
from .primitives import Border, Filter
from .simd import BLOCK, GROUP, MAX_LANES, WIDTH, Block

Lanes = tuple[int, ...]

#: How many bytes before it reads them a loop asks for its source.
_LEAD = 2048
#: The widest border that is quicker to paint downwards.
_THIN = 8


@entry_point
def gather(
    source: Array, offsets: Array, sizes: Array, planes: int, lanes: Lanes,
    geometry: Array, filter: int, border: int, fill: Array, formula: Any, table: Any,
    out: Array, out_offsets: Array, planar: bool, streams: bool, first: int, last: int,
) -> None:  # fmt: skip
    """Windows in which each output pixel is one source pixel, or the fill."""
    n = len(lanes)
    tallest, widest = geometry[5, 0, first:last].max(), geometry[5, 1, first:last].max()
    rows, columns = np.empty(tallest, np.int64), np.empty(widest, np.int64)
    line = np.empty(widest * n, source.dtype)
    in_place = filter == Filter.NONE and (border == Border.NONE or border == Border.CONSTANT)
    across = 1 if planar else n * planes
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        if height == 0 or width == 0:
            continue
        area, elements = height * width, sizes[0, b] * stride
        (top, bottom, row), (left, right, column) = _inside(geometry, 0, b), _inside(geometry, 1, b)
        down, step, count, turns = geometry[4, 0, b], geometry[4, 1, b], right - left, 1
        if not in_place:
            _locate(rows, geometry, 0, b, filter, border)
            _locate(columns, geometry, 1, b, filter, border)
            top, bottom, left, right, step, count, turns = 0, 1, 0, width, 1, width, height
        lead = -(-_LEAD // max(stride * source.itemsize, 1)) * stride * down
        # Small images are over before the CPU's own prefetcher has found them.
        if elements * planes * source.itemsize <= 8 * _LEAD and b + 1 < last:
            lead = offsets[b + 1] - offsets[b] + (_inside(geometry, 0, b + 1)[2] - row) * stride
        # Whole rows, in order, are one long row. Streaming would read that once for each channel.
        whole = in_place and top < bottom and count == width == sizes[1, b] and step == down == 1
        if whole and (n == 1 or not streams):
            bottom, count = top + 1, (bottom - top) * width
        apart = area if planar else 1
        for plane in range(planes if top < bottom and count else 0):
            base = offsets[b] + plane * elements
            values, start = (source, base + row * stride + column * n) if in_place else (line, 0)
            for y in range(turns):
                if not in_place:
                    _pick_pixels(source, base + rows[y] * stride, columns, width, lanes, line)
                to = out_offsets[b] + plane * apart + ((top + y) * width + left) * across
                block = Block(bottom - top, count, start, stride * down, lead, to, width * across, apart)
                _finish(values, block, step, lanes, plane, across, formula, table, out, streams)
        if border == Border.CONSTANT:
            _paint_border(out, out_offsets[b], geometry, b, fill, planar)
    simd.fence()


@entry_point
def resample(
    source: Array, offsets: Array, sizes: Array, planes: int, lanes: Lanes,
    geometry: Array, filter: int, border: int, fill: Array, formula: Any, table: Any,
    out: Array, out_offsets: Array, planar: bool, streams: bool, first: int, last: int,
) -> None:  # fmt: skip
    """Bilinear and bicubic windows, a row at a time: down the columns, then along the row."""
    n = len(lanes)
    tall = np.zeros(geometry[1, 1, first:last].max() * n + MAX_LANES, np.float32)
    line = np.empty((geometry[5, 1, first:last].max() + GROUP) * n + WIDTH, source.dtype)
    across = 1 if planar else n * planes
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        extent, apart = geometry[1, 1, b], height * width if planar else 1
        row_starts, row_counts, row_weights = _taps(geometry, 0, b, filter)
        starts, _, weights = _taps(geometry, 1, b, filter)
        starts, weights = _in_groups(starts, weights, extent, n)
        for plane in range(planes):
            corner = offsets[b] + (plane * sizes[0, b] + geometry[0, 0, b]) * stride + geometry[0, 1, b] * n
            for y in range(height):
                row, to = corner + row_starts[y] * stride, out_offsets[b] + plane * apart + y * width * across
                _blend_rows(source, row, stride, row_weights, y, row_counts[y], tall, extent * n)
                # The planes take turns to ask for their next `n` rows.
                wanted, pace = (out_offsets[b], 0) if streams else (to + y % n * apart + width * across, n)
                _blend_columns(line, tall, starts, weights, out, lanes, wanted, pace)
                block = Block(1, width, 0, 0, 0, to, 0, apart)
                _finish(line, block, 1, lanes, plane, across, formula, table, out, streams)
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
    values: Array, block: Block, step: int, lanes: Lanes, plane: int, across: int,
    formula: Any, table: Any, out: Array, streams: bool,
) -> None:  # fmt: skip
    """Rows are read in direction `step`. The output's pixels are `across` elements apart."""
    n = len(lanes)
    if table is not None or block.count < WIDTH or across > n:
        _finish_each(values, block, step, lanes, plane, across, formula, table, out)
    elif n > 1 and across == n:
        if step == 1:
            simd.interleave_forwards(out, values, formula, lanes, block, plane)
        else:
            simd.interleave_backwards(out, values, formula, lanes, block, plane)
    elif streams and (np.int64(out.ctypes.data) // 4 + block.to | block.apart | block.count) % WIDTH == 0:
        if step == 1:
            simd.stream_forwards(out, values, formula, lanes, block, plane)
        else:
            simd.stream_backwards(out, values, formula, lanes, block, plane)
    elif step == 1:
        simd.finish_forwards(out, values, formula, lanes, block, plane)
    else:
        simd.finish_backwards(out, values, formula, lanes, block, plane)


@exact
def _finish_each(
    values: Array, block: Block, step: int, lanes: Lanes, plane: int, across: int,
    formula: Any, table: Any, out: Array,
) -> None:  # fmt: skip
    n = len(lanes)
    for y in range(block.rows):
        start, to = block.start + y * block.stride, block.to + y * block.pitch
        for x in range(block.count):
            for c in range(n):
                value, place = values[u(start + step * x * n + c)], u(to + c * block.apart + x * across)
                if table is not None:
                    out[place] = table[u(plane + c), u(value)]
                elif formula is not None:
                    single, terms = float32(value), formula[u(plane + c)]
                    if holds_bytes(values):
                        single = single * terms[0] + single * terms[1]
                    out[place] = (single - terms[2]) / terms[3]
                else:
                    out[place] = value


@inlined
def _inside(geometry: Array, axis: int, b: int) -> tuple[int, int, int]:
    """With no filter: the output pixels along one axis that lie in the box, and the first one's source."""
    start, extent = geometry[0, axis, b], geometry[1, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    first = -origin if step == 1 else origin - extent + 1
    begin, end = min(max(first, 0), size), min(max(first + extent, 0), size)
    return begin, end, start + origin + step * begin


@exact
def _locate(places: Array, geometry: Array, axis: int, b: int, filter: int, border: int) -> None:
    """Finds each output pixel's source along one axis."""
    start, extent, scaled = geometry[0, axis, b], geometry[1, axis, b], geometry[2, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    if filter != Filter.NONE:
        _locate_nearest(places, start, extent, scaled, origin, step, size, filter)
        return
    for i in range(size):
        p = origin + step * i
        if 0 <= p < extent:
            places[i] = start + p
        elif border == Border.EDGE:
            places[i] = start + min(max(p, 0), extent - 1)
        else:
            period = 2 * extent if border == Border.SYMMETRIC else max(2 * extent - 2, 1)
            p %= period
            places[i] = start + min(p, period - p - (border == Border.SYMMETRIC))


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
def _paint_border(out: Array, at: int, geometry: Array, b: int, fill: Array, planar: bool) -> None:
    n, height, width = len(fill), geometry[5, 0, b], geometry[5, 1, b]
    (top, bottom, _), (left, right, _) = _inside(geometry, 0, b), _inside(geometry, 1, b)
    step, apart = (1, height * width) if planar else (n, 1)
    for c in range(n):
        colour, corner = fill[c], at + c * apart
        for begin, end in ((0, top), (bottom, height)):
            _paint(out, corner + begin * width * step, step, (end - begin) * width, colour)
        for begin, end in ((0, left), (right, width)):
            if end - begin <= _THIN:
                for x in range(begin, end):
                    _paint(out, corner + (top * width + x) * step, width * step, bottom - top, colour)
            else:
                for y in range(top, bottom):
                    _paint(out, corner + (y * width + begin) * step, step, end - begin, colour)


@exact
def _paint(out: Array, at: int, step: int, count: int, colour: Any) -> None:
    for i in range(u(count)):
        out[u(at) + i * u(step)] = colour


@allocating
def _taps(geometry: Array, axis: int, b: int, filter: int) -> tuple[Array, Array, Array]:
    """For each output pixel along one axis: its first source pixel, how many it blends, and their weights."""
    extent, scaled = geometry[1, axis, b], geometry[2, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    ratio = extent / scaled
    stretch = max(ratio, 1.0)
    reach = 0.5 if extent == scaled else stretch * (2 if filter == Filter.BICUBIC else 1)
    most, shrink = min(int(np.ceil(2 * reach)), extent), 1 / stretch
    starts, counts = np.empty(size, np.int64), np.empty(size, np.int64)
    weights = np.empty((size, most), np.float32)
    for i in range(u(size)):
        centre = (origin + step * np.int64(i) + 0.5) * ratio
        low = max(int(centre - reach + 0.5), 0)
        count = min(int(centre + reach + 0.5), extent, low + most) - low
        starts[i], counts[i] = low, count
        total = 0.0
        for k in range(most):
            x = abs(low + k + 0.5 - centre) * shrink
            if filter == Filter.BILINEAR:
                weight = max(1 - x, 0.0)
            elif x < 1:
                weight = (1.5 * x - 2.5) * x * x + 1
            else:
                weight = min(((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
            weight = weight if k < count else 0.0
            weights[i, u(k)] = weight
            total += weight
        for k in range(most):
            weights[i, u(k)] *= float32(1 / total)
    return starts, counts, weights


@allocating
def _in_groups(starts: Array, weights: Array, extent: int, n: int) -> tuple[Array, Array]:
    """As `blend_columns` takes them: starts in elements, and as many taps for each pixel, all in the box."""
    size, most = weights.shape
    groups = -(-size // GROUP)
    firsts, grouped = np.zeros(groups * GROUP, np.int64), np.zeros((groups, most, WIDTH), np.float32)
    for i in range(u(size)):
        start = min(starts[i], extent - most)
        firsts[i], late = start * n, starts[i] - start
        for k in range(most - late):
            for lane in range(u(MAX_LANES)):
                grouped[i // u(GROUP), u(late + k), i % u(GROUP) * u(MAX_LANES) + lane] = weights[i, u(k)]
    return firsts, grouped


@inlined
def _blend_rows(
    source: Array, row: int, stride: int, weights: Array, y: int, taps: int, line: Array, count: int
) -> None:
    if count >= BLOCK:
        simd.blend_rows(line, source, weights, row, stride, y * weights.shape[1], taps, count)
        return
    line[:count] = -0.0
    for k in range(taps):
        at, weight = u(row + k * stride), weights[y, k]
        for i in range(u(count)):
            line[i] = fma(float32(source[at + i]), weight, line[i])


@exact
def _blend_columns(
    line: Array, tall: Array, starts: Array, weights: Array, out: Array, lanes: Lanes, wanted: int, pace: int
) -> None:
    count, taps = len(starts), weights.shape[1]
    # A constant number of taps lets the compiler unroll them. Scales up to 2 need no more than 4.
    if taps == 2:
        simd.blend_columns(line, tall, starts, weights, out, lanes, count, 2, wanted, pace)
    elif taps == 3:
        simd.blend_columns(line, tall, starts, weights, out, lanes, count, 3, wanted, pace)
    elif taps == 4:
        simd.blend_columns(line, tall, starts, weights, out, lanes, count, 4, wanted, pace)
    else:
        simd.blend_columns(line, tall, starts, weights, out, lanes, count, taps, wanted, pace)
