"""The numba loops for windows that only move pixels. finish.py has the conventions."""

from typing import Any

import numpy as np
from numba import float32
from numba import uint64 as u

from ..primitives import Border, Filter
from . import simd
from .finish import Channels, finish
from .jit import Array, entry_point, exact, inlined
from .simd import WIDTH, Block

#: How many bytes before it reads them a loop asks for its source.
_LEAD = 2048
#: The widest border that is quicker to paint downwards.
_THIN = 8


@entry_point
def gather(
    source: Array, offsets: Array, sizes: Array, planes: int, interleaved: Channels,
    geometry: Array, filter: int, border: int, fill: Array, formula: Any, table: Any,
    out: Array, out_offsets: Array, planar: bool, streams: bool, first: int, last: int,
) -> None:  # fmt: skip
    """Run a window in which each output pixel is one source pixel, or the fill."""
    n = len(interleaved)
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
        lead = _lead(source, offsets, sizes, planes, n, geometry, b, last)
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
                    _pick_pixels(source, base + rows[y] * stride, columns, width, interleaved, line)
                to = out_offsets[b] + plane * apart + ((top + y) * width + left) * across
                block = Block(bottom - top, count, start, stride * down, lead, to, width * across, apart)
                finish(values, block, step, interleaved, plane, across, formula, table, out, streams)
        if border == Border.CONSTANT:
            _paint_border(out, out_offsets[b], geometry, b, fill, planar)
    simd.fence()


@entry_point
def gather_padded(
    source: Array, offsets: Array, sizes: Array, planes: int, interleaved: Channels, geometry: Array,
    fill: Array, formula: Array, out: Array, out_offsets: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Do as `gather` does, for a constant `fill` that comes before the finish, and planes that are streamed.

    Those need whole rows, so each image is first put together with its border, on a canvas.
    """
    n = len(interleaved)
    canvas = np.empty((geometry[5, 0, first:last] * geometry[5, 1, first:last]).max() * n, source.dtype)
    widest = geometry[5, 1, first:last].max()
    blanks = np.empty(planes * widest * n, source.dtype)
    for i in range(len(blanks)):
        blanks[i] = fill[i // (widest * n) + i % n]
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        (top, bottom, row), (left, right, column) = _inside(geometry, 0, b), _inside(geometry, 1, b)
        down, step, count, pitch = geometry[4, 0, b], geometry[4, 1, b], right - left, width * n
        if step == -1:
            left, column = width - right, column - count + 1
        lead = _lead(source, offsets, sizes, planes, n, geometry, b, last)
        for plane in range(planes):
            start = offsets[b] + (plane * sizes[0, b] + row) * stride + column * n
            _copy(canvas, blanks, Block(height, pitch, plane * widest * n, 0, 0, 0, pitch, 0))
            block = Block(
                bottom - top, count * n, start, stride * down, lead, top * pitch + left * n, pitch, 0
            )
            _copy(canvas, source, block)
            to = out_offsets[b] + plane * height * width
            block = Block(height, width, (step == -1) * (pitch - n), pitch, 0, to, width, height * width)
            finish(canvas, block, step, interleaved, plane, 1, formula, None, out, True)
    simd.fence()


@entry_point
def copy_boxes(
    source: Array, boxes: Array, planes: int, pixel: int, out: Array, out_offsets: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    """Copy bytes. The rows of `boxes` are an image's offset and size, then its box's corner and size."""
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
def _lead(
    source: Array, offsets: Array, sizes: Array, planes: int, n: int, geometry: Array, b: int, last: int
) -> int:
    """Return the distance from what is being read of an image to what to prefetch."""
    stride = sizes[1, b] * n
    # Small images are over before the CPU's own prefetcher has found them.
    if sizes[0, b] * stride * planes * source.itemsize <= 8 * _LEAD and b + 1 < last:
        rows = _inside(geometry, 0, b + 1)[2] - _inside(geometry, 0, b)[2]
        return offsets[b + 1] - offsets[b] + rows * stride
    return -(-_LEAD // max(stride * source.itemsize, 1)) * stride * geometry[4, 0, b]


@inlined
def _copy(out: Array, values: Array, block: Block) -> None:
    if block.count >= 2 * WIDTH:
        simd.copy_block(out, values, block)
        return
    for y in range(block.rows):
        for x in range(block.count):
            out[block.to + y * block.pitch + x] = values[block.start + y * block.stride + x]


@inlined
def _inside(geometry: Array, axis: int, b: int) -> tuple[int, int, int]:
    """Return the span of unfiltered output along an axis that lies in the box, and its first source."""
    start, extent = geometry[0, axis, b], geometry[1, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    first = -origin if step == 1 else origin - extent + 1
    begin, end = min(max(first, 0), size), min(max(first + extent, 0), size)
    return begin, end, start + origin + step * begin


@exact
def _locate(indices: Array, geometry: Array, axis: int, b: int, filter: int, border: int) -> None:
    """Find each output pixel's source along one axis."""
    start, extent, scaled = geometry[0, axis, b], geometry[1, axis, b], geometry[2, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    if filter != Filter.NONE:
        _locate_nearest(indices, start, extent, scaled, origin, step, size, filter)
        return
    for i in range(size):
        p = origin + step * i
        if 0 <= p < extent:
            indices[i] = start + p
        elif border == Border.EDGE:
            indices[i] = start + min(max(p, 0), extent - 1)
        else:
            period = 2 * extent if border == Border.SYMMETRIC else max(2 * extent - 2, 1)
            p %= period
            indices[i] = start + min(p, period - p - (border == Border.SYMMETRIC))


@exact
def _locate_nearest(
    indices: Array, start: int, extent: int, scaled: int, origin: int, step: int, size: int, filter: int
) -> None:
    ratio = extent / scaled
    single = float32(extent) / float32(scaled)
    running = ratio / 2  # PIL adds the ratio up, and its rounding errors decide ties.
    for p in range(scaled):
        if filter == Filter.NEAREST_PIL:
            nearest = int(running)
        elif filter == Filter.OPENCV_NEAREST:
            nearest = int(p * (1 / (scaled / extent)))
        elif filter == Filter.NEAREST_FLOOR:
            nearest = int(float32(p) * single)
        else:
            nearest = int(float32(p + 0.5) * single)
        running += ratio
        if 0 <= (p - origin) * step < size:
            indices[(p - origin) * step] = start + min(nearest, extent - 1)


@exact
def _pick_pixels(
    source: Array, row: int, columns: Array, width: int, interleaved: Channels, line: Array
) -> None:
    n = len(interleaved)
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
