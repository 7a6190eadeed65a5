"""The numba loops for `Warp`.

The image is first copied into a frame, in which no position needs a test for the border. The channels of a
byte image are packed into 32-bit words there, so that one look-up fetches four of them.
"""

from typing import Any

import numpy as np
from numba import float32, int32, uint32
from numba import uint64 as u

from ..inplace_ops import Backend, Grid
from .jit import Array, contracted, entry_point, exact, fma, holds_bytes, inlined, stored

#: About how many pixels are located at a time.
_BAND = 1024


@entry_point
def warp(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, numbers: Array,
    bilinear: bool, grid: int, fused: bool, backend: int, fill: Array, fades_twice: bool, like: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    """Warp by nearest or bilinear interpolation. `like` has the dtype of a frame's words."""
    together = 4 if holds_bytes(data) else 1
    words, black = -(-channels // together), np.zeros(channels, data.dtype)
    hard, singles = backend == Backend.PIL, np.empty(numbers.shape[1], np.float32)
    for b in range(first, last):
        matrix = numbers[b]
        for k in range(len(singles)):
            singles[k] = matrix[k]
        height, width = int(matrix[9]), int(matrix[10])
        out_height, out_width = int(matrix[11]), int(matrix[12])
        if not chosen[b] or min(height, width, out_height, out_width) == 0:
            continue
        stride, area, image = sizes[1, b], sizes[0, b] * sizes[1, b], data[offsets[b] :]
        if not (bilinear or grid) and _shifts_rows(matrix):
            before = np.empty(area, data.dtype)
            for c in range(channels):
                _shift_rows(image[c * area :], stride, matrix, fill[c], before)
            continue
        frames = np.empty((words, (height + 3) * (width + 3)), like.dtype)
        for word in range(words):
            c, border = word * together, black if bilinear else fill
            frame_of(
                image[c * area :], area, stride, height, width, border[c:], bilinear and hard, frames[word]
            )
        rows = max(1, _BAND // out_width) if out_width == stride else 1
        indices, parts = np.empty(rows * out_width, np.uint32), np.empty((3, rows * out_width), np.float32)
        taps = np.empty((4, rows * out_width), like.dtype)
        for y in range(0, out_height, rows):
            count = min(rows, out_height - y) * out_width
            for at in range(0, count, out_width):
                if grid:
                    _locate_on_grid(singles, grid, fused, y + at // out_width, indices, at)
                elif bilinear:
                    _locate_between(
                        singles, y + at // out_width, fades_twice and not hard, indices, parts, at
                    )
                    if hard:
                        _mark_inside(matrix, y + at // out_width, parts[2][at:])
                else:
                    _locate_nearest(matrix, y + at // out_width, indices, at)
            for c in range(channels):
                if c % together == 0:
                    fetch(frames[c // together], indices, count, width + 3, bilinear, taps)
                out, shift = image[c * area + y * stride :], uint32(8 * (c % together))
                if bilinear:
                    interpolate(taps, shift, parts, count, float32(fill[c]), hard, out)
                else:
                    for i in range(count):
                        out[i] = channel_of(taps[0, i], shift) if holds_bytes(data) else taps[0, i]


@exact
def _shifts_rows(m: Array) -> bool:
    """Return whether `_locate_nearest` would find neighbours side by side, as for a horizontal shear."""
    if not (m[0] == m[8] == 1 and m[3] == m[6] == m[7] == 0):
        return False
    for y in range(int(m[11])):
        start = m[1] * y + m[2]
        if not start - np.floor(start) < 1 - 1e-6:  # Further along the row, it might round up.
            return False
    return True


@exact
def _shift_rows(plane: Array, stride: int, m: Array, fill: Any, before: Array) -> None:
    height, width, count = m[9], m[10], int(m[12])
    for i in range(u(len(before))):
        before[i] = plane[i]
    for y in range(int(m[11])):
        row = int(_within(m[4] * y + m[5], -1.0, height) + 1) - 1
        shift = int(np.floor(_within(m[1] * y + m[2], -m[12], width)))
        begin = max(-shift, 0)
        end = max(min(int(width) - shift, count), begin) if 0 <= row < height else begin
        out = plane[y * stride : y * stride + count]
        for x in range(u(count)):
            out[x] = fill
        at, to = u(row * stride + shift + begin), u(begin)
        for x in range(u(end - begin)):
            out[to + x] = before[at + x]


@inlined
def channel_of(word: Any, shift: Any) -> Any:
    return int32(uint32(uint32(word) >> (shift & uint32(31))) & uint32(255))


@exact
def frame_of(
    image: Array, area: int, stride: int, height: int, width: int, border: Array, repeats: bool, frame: Array
) -> None:
    """Copy the image with one pixel around it and a spare row and column, which may repeat its edge."""
    last = min(len(border), 4) - 1
    second, third, fourth = min(1, last), min(2, last), last
    outside = _packed(border, u(0), u(second), u(third), u(fourth)) if holds_bytes(image) else border[0]
    for y in range(-1, height + 2):
        at, to = u(min(max(y, 0), height - 1) * stride), u((y + 1) * (width + 3) + 1)
        if not repeats and not 0 <= y < height:
            for x in range(u(width)):
                frame[to + x] = outside
        elif holds_bytes(image):
            b, c, d = at + u(second * area), at + u(third * area), at + u(fourth * area)
            for x in range(u(width)):
                frame[to + x] = _packed(image, at + x, b + x, c + x, d + x)
        else:
            for x in range(u(width)):
                frame[to + x] = image[at + x]
        end = to + u(width)
        frame[to - u(1)] = frame[to] if repeats else outside
        frame[end] = frame[end + u(1)] = frame[end - u(1)] if repeats else outside


@inlined
def _packed(values: Array, a: int, b: int, c: int, d: int) -> Any:
    return uint32(
        uint32(values[a]) | uint32(values[b]) << 8 | uint32(values[c]) << 16 | uint32(values[d]) << 24
    )


@inlined
def _within(position: Any, low: Any, high: Any) -> Any:
    """Clamp a position. NaN, from a degenerate matrix, comes out as `low`."""
    position = position if position > low else low
    return position if position < high else high


@inlined
def _index(x: Any, y: Any, width: Any) -> Any:
    """Return the index of a position in the frame, which is not negative."""
    return uint32(int32(y) * int32(int(width) + 3) + int32(x))


@exact
def _locate_nearest(m: Array, y: int, indices: Array, at: int) -> None:
    height, width, affine = m[9], m[10], m[6] == 0 and m[7] == 0 and m[8] == 1
    xx, yx, wx, x0, y0, w0 = m[0], m[3], m[6], m[1] * y + m[2], m[4] * y + m[5], m[7] * y + m[8]
    for i in range(int(m[12])):
        x = np.float64(int32(i))
        column, row = xx * x + x0, yx * x + y0
        if not affine:
            column, row = column / (wx * x + w0), row / (wx * x + w0)
        indices[u(at + i)] = _index(_within(column, -1.0, width) + 1, _within(row, -1.0, height) + 1, width)


@exact
def _locate_on_grid(m: Array, grid: int, fused: bool, y: int, indices: Array, at: int) -> None:
    height, width, one, half = m[9], m[10], float32(1), float32(0.5)
    left, top = ((one - m[12]) * half, (one - m[11]) * half) if grid == Grid.AFFINE else (half, half)
    down = float32(y) + top
    for i in range(int(m[12])):
        x = float32(int32(i)) + left
        column, row = _dot(x, down, m, 0, fused) + m[2], _dot(x, down, m, 3, fused) + m[5]
        if grid == Grid.PERSPECTIVE:
            depth = _dot(x, down, m, 6, fused) + one
            column, row = column / depth - one, row / depth - one
        column = np.rint(fma(column + one, width * half, -half))
        row = np.rint(fma(row + one, height * half, -half))
        indices[u(at + i)] = _index(
            _within(column, -one, width) + one, _within(row, -one, height) + one, width
        )


@inlined
def _dot(x: Any, y: Any, m: Array, at: int, fused: bool) -> Any:
    return fma(y, m[at + 1], x * m[at]) if fused else x * m[at] + y * m[at + 1]


@contracted
def _locate_between(m: Array, y: int, fades_twice: bool, indices: Array, parts: Array, at: int) -> None:
    """Locate a row. `parts` gets each point's distance past column and row, and the share not filled."""
    height, width, down, one, half = m[9], m[10], float32(y), float32(1), float32(0.5)
    xx, yx, wx, x0, y0, w0 = m[0], m[3], m[6], m[1] * down + m[2], m[4] * down + m[5], m[7] * down + m[8]
    right, below, shown = parts[0], parts[1], parts[2]
    for i in range(int(m[12])):
        x, to = float32(int32(i)), u(at + i)
        scale = one / (wx * x + w0)
        column = _within((xx * x + x0) * scale + half, float32(0), width + one)
        row = _within((yx * x + y0) * scale + half, float32(0), height + one)
        indices[to] = _index(column, row, width)
        right[to], below[to] = column - float32(int32(column)), row - float32(int32(row))
        shown[to] = _cover(column, width) * _cover(row, height) if fades_twice else one


@exact
def _mark_inside(m: Array, y: int, shown: Array) -> None:
    """Mark what is within a hard border. In float64, since a shear puts many positions right on it."""
    height, width = m[9], m[10]
    xx, yx, wx, x0, y0, w0 = m[0], m[3], m[6], m[1] * y + m[2], m[4] * y + m[5], m[7] * y + m[8]
    for i in range(int(m[12])):
        x = np.float64(int32(i))
        column, row, depth = xx * x + x0, yx * x + y0, wx * x + w0
        if depth < 0:
            column, row, depth = -column, -row, -depth
        shown[i] = (column >= 0) & (column < width * depth) & (row >= 0) & (row < height * depth)


@inlined
def _cover(position: Any, side: Any) -> Any:
    """Return how much of a pixel at this position in the frame lies in the image."""
    one = float32(1)
    nearer = position if position < side + one - position else side + one - position
    return nearer if nearer < one else one


@exact
def fetch(frame: Array, indices: Array, count: int, stride: int, all_four: bool, taps: Array) -> None:
    if not all_four:
        for i in range(count):
            taps[0, i] = frame[indices[i]]
        return
    for i in range(count):
        at = u(indices[i])
        taps[0, i], taps[1, i] = frame[at], frame[at + u(1)]
        taps[2, i], taps[3, i] = frame[at + u(stride)], frame[at + u(stride + 1)]


@contracted
def interpolate(taps: Array, shift: Any, parts: Array, count: int, fill: Any, hard: bool, out: Array) -> None:
    # PIL truncates in float64. The margin keeps float32 from ending just below a whole number.
    bias = float32(0 if not holds_bytes(out) else 1e-4 if hard else 0.5)
    for i in range(count):
        a, b = _tap(taps[0, i], shift, out), _tap(taps[1, i], shift, out)
        c, d = _tap(taps[2, i], shift, out), _tap(taps[3, i], shift, out)
        upper, lower = a + (b - a) * parts[0, i], c + (d - c) * parts[0, i]
        out[i] = stored((upper + (lower - upper) * parts[1, i] - fill) * parts[2, i] + fill + bias, out)


@inlined
def _tap(word: Any, shift: Any, out: Array) -> Any:
    return float32(channel_of(word, shift)) if holds_bytes(out) else float32(word)
