"""The numba loop for a bicubic `Warp`. That is PIL's: bytes, up to three channels and a hard border.

As in warp.py, the image is first copied into a frame, with a pixel's channels in one 32-bit word.
"""

from typing import Any

import numpy as np
from numba import float32, int32, uint8, uint32
from numba import uint64 as u

from .jit import Array, clamp, contracted, entry_point, exact, inlined

#: How many times the frame repeats the image's edge.
_MARGIN = 2


@entry_point
def warp(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, numbers: Array,
    fill: Array, first: int, last: int,
) -> None:  # fmt: skip
    for b in range(first, last):
        m = numbers[b]
        height, width, out_height, out_width = int(m[9]), int(m[10]), int(m[11]), int(m[12])
        if not chosen[b] or min(height, width, out_height, out_width) == 0:
            continue
        stride, area, image = sizes[1, b], sizes[0, b] * sizes[1, b], data[offsets[b] :]
        frame = np.empty((height + 2 * _MARGIN) * (width + 2 * _MARGIN), np.uint32)
        _frame(image, area, stride, channels, height, width, frame)
        indices, parts = np.empty(out_width, np.int32), np.empty((2, out_width), np.float32)
        taps, lines = np.zeros((4, 4 * out_width), np.uint32), np.empty((4, out_width), np.float32)
        for y in range(out_height):
            _locate(m, y, indices, parts)
            _fetch(frame, indices, width + 2 * _MARGIN, taps)
            for c in range(channels):
                for row in range(4):
                    _across(taps[row], uint32(8 * c), parts[0], lines[row])
                _down(lines, parts[1], indices, fill[c], image[c * area + y * stride :])


@exact
def _frame(
    image: Array, area: int, stride: int, channels: int, height: int, width: int, frame: Array
) -> None:
    green, blue = u(min(1, channels - 1) * area), u((channels - 1) * area)
    for y in range(height + 2 * _MARGIN):
        at, to = u(min(max(y - _MARGIN, 0), height - 1) * stride), y * (width + 2 * _MARGIN) + _MARGIN
        for x in range(u(width)):
            red = uint32(image[at + x])
            frame[u(to) + x] = red | uint32(image[green + at + x]) << 8 | uint32(image[blue + at + x]) << 16
        for x in range(1, _MARGIN + 1):
            frame[u(to - x)], frame[u(to + width - 1 + x)] = frame[u(to)], frame[u(to + width - 1)]


@exact
def _locate(m: Array, y: int, indices: Array, parts: Array) -> None:
    """Find each pixel's first tap in the frame (-1 for the fill), and its distance past column and row."""
    height, width, affine = m[9], m[10], m[6] == 0 and m[7] == 0 and m[8] == 1
    xx, yx, wx, x0, y0, w0 = m[0], m[3], m[6], m[1] * y + m[2], m[4] * y + m[5], m[7] * y + m[8]
    stride, right, below = int32(int(width) + 2 * _MARGIN), parts[0], parts[1]
    for i in range(len(indices)):
        x = np.float64(int32(i))
        column, row = xx * x + x0, yx * x + y0
        if not affine:
            column, row = column / (wx * x + w0), row / (wx * x + w0)
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        column, row = column + 0.5 if inside else 0.0, row + 0.5 if inside else 0.0
        left, top = int32(column), int32(row)
        indices[i] = top * stride + left if inside else -1
        right[i], below[i] = column - left, row - top


@exact
def _fetch(frame: Array, indices: Array, stride: int, taps: Array) -> None:
    for row in range(4):
        out = taps[row]
        for i in range(len(indices)):
            at = u(max(indices[i], 0) + row * stride)
            a, b, c, d = frame[at], frame[at + u(1)], frame[at + u(2)], frame[at + u(3)]
            out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3] = a, b, c, d


@inlined
def _level(word: Any, shift: Any) -> Any:
    return float32(int32(uint32(uint32(word) >> (shift & uint32(31))) & uint32(255)))


@inlined
def _cubic(a: Any, b: Any, c: Any, d: Any, share: Any) -> Any:
    """Interpolate between `b` and `c` by cubic convolution with a = -1."""
    third = (b - a) + (d - c)
    return ((third * share + ((a - b) - third)) * share + (c - a)) * share + b


@contracted
def _across(taps: Array, shift: Any, shares: Array, out: Array) -> None:
    for i in range(len(out)):
        a, b = _level(taps[4 * i], shift), _level(taps[4 * i + 1], shift)
        out[i] = _cubic(a, b, _level(taps[4 * i + 2], shift), _level(taps[4 * i + 3], shift), shares[i])


@contracted
def _down(lines: Array, shares: Array, indices: Array, fill: int, out: Array) -> None:
    for i in range(len(indices)):
        # PIL truncates in float64. The margin keeps float32 from ending just below a whole number.
        value = _cubic(lines[0, i], lines[1, i], lines[2, i], lines[3, i], shares[i]) + float32(1e-4)
        out[i] = uint8(int32(clamp(value, float32(0), float32(255)))) if indices[i] >= 0 else fill
