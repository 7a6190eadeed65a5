"""The numba loops for `WarpAffine`, which goes about it as warp.py does, and for `ShiftHSV`."""

from typing import Any

import numpy as np
from numba import float32, int32, uint32

from ..primitives import Border
from .jit import Array, clamp, contracted, entry_point, exact, holds_bytes, inlined, stored
from .warp import _within, channel_of, fetch, frame_of, interpolate

#: Along a longer side, float32 positions could be off by a tenth of a level.
_LONGEST_IN_FLOAT32 = 2048


@entry_point
def warp_affine(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, matrices: Array,
    bilinear: bool, border: int, fill: Array, fixed_point: bool, like: Array, first: int, last: int,
) -> None:  # fmt: skip
    together, is_simple = 4 if holds_bytes(data) else 1, border == Border.CONSTANT and not fixed_point
    for b in range(first, last):
        height, width, m = sizes[0, b], sizes[1, b], matrices[b]
        area, image = height * width, data[offsets[b] :]
        if not chosen[b] or area == 0:
            continue
        frames = np.empty((-(-channels // together), (height + 3) * (width + 3)), like.dtype)
        for c in range(0, channels, together):
            frame_of(image[c * area :], area, width, height, width, fill[c:], False, frames[c // together])
        columns, rows, indices = np.empty(width), np.empty(width), np.empty(width, np.uint32)
        parts, taps = np.ones((3, width), np.float32), np.empty((4, width), like.dtype)
        for y in range(height):
            if is_simple and not bilinear:
                _locate_nearest(m, y, height, indices)
            elif is_simple and max(height, width) <= _LONGEST_IN_FLOAT32:
                _locate_between(m, y, height, indices, parts[0], parts[1])
            else:
                _locate(columns, m[0], m[1] * y + m[2], width, bilinear, border, fixed_point)
                _locate(rows, m[3], m[4] * y + m[5], height, bilinear, border, fixed_point)
                _split(columns, rows, indices, parts[0], parts[1])
            for c in range(channels):
                if c % together == 0:
                    fetch(frames[c // together], indices, width, width + 3, bilinear, taps)
                out, shift = image[c * area + y * width :], uint32(8 * (c % together))
                if bilinear:
                    interpolate(taps, shift, parts, width, float32(0), False, out)
                else:
                    for i in range(width):
                        out[i] = channel_of(taps[0, i], shift) if holds_bytes(data) else taps[0, i]


@exact
def _locate_nearest(m: Array, y: int, height: int, indices: Array) -> None:
    """Do as `_locate` and `_split` do for a constant border, in one pass."""
    width, across, down, left, top = len(indices), m[0], m[3], m[1] * y + m[2], m[4] * y + m[5]
    for i in range(width):
        column = _within(np.floor(across * int32(i) + left + 0.5) + 1, 0.0, width + 1.0)
        row = _within(np.floor(down * int32(i) + top + 0.5) + 1, 0.0, height + 1.0)
        indices[i] = int32(row * (width + 3.0) + column)


@contracted
def _locate_between(m: Array, y: int, height: int, indices: Array, right: Array, below: Array) -> None:
    width, across, down, zero = len(indices), float32(m[0]), float32(m[3]), float32(0)
    left, top = float32(m[1] * y + m[2] + 1), float32(m[4] * y + m[5] + 1)
    for i in range(width):
        column = _within(across * float32(int32(i)) + left, zero, float32(width + 1))
        row = _within(down * float32(int32(i)) + top, zero, float32(height + 1))
        right[i], below[i] = column - np.floor(column), row - np.floor(row)
        indices[i] = int32(np.floor(row) * float32(width + 3) + np.floor(column))


@exact
def _locate(
    out: Array, slope: float, start: float, side: int, bilinear: bool, border: int, fixed_point: bool
) -> None:
    """Find a row's positions along one axis of the frame."""
    if fixed_point:
        for i in range(len(out)):
            out[i] = (np.rint(slope * int32(i) * 1024) + np.rint(start * 1024)) * (1 / 1024)
    else:
        for i in range(len(out)):
            out[i] = slope * int32(i) + start
    if fixed_point or not bilinear:
        steps, step = (32.0, 1 / 32) if bilinear else (1.0, 1.0)
        for i in range(len(out)):
            out[i] = np.floor(out[i] * steps + 0.5) * step
    if border >= Border.REFLECT:
        half = 0.5 if border == Border.SYMMETRIC else 0.0
        period = max(2 * (side - 1 + 2 * half), 1.0)
        inverse = 1 / period
        for i in range(len(out)):
            out[i] = abs(out[i] + half - period * np.rint((out[i] + half) * inverse)) - half
    low, high = (-1.0, side + 0.0) if border == Border.CONSTANT else (0.0, side - 1.0)
    for i in range(len(out)):
        position = out[i] if out[i] > low else low
        out[i] = (position if position < high else high) + 1


@exact
def _split(columns: Array, rows: Array, indices: Array, right: Array, below: Array) -> None:
    stride = int32(len(indices) + 3)
    for i in range(len(indices)):
        left, top = int32(columns[i]), int32(rows[i])
        indices[i], right[i], below[i] = top * stride + left, columns[i] - left, rows[i] - top


@entry_point
def shift_hsv(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, shifts: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    for b in range(first, last):
        if chosen[b]:
            area, image = sizes[0, b] * sizes[1, b], data[offsets[b] :]
            hue, saturation, value = float32(shifts[b, 0]), float32(shifts[b, 1]), float32(shifts[b, 2])
            _shift(image[:area], image[area:], image[2 * area :], hue, saturation, value)


@exact
def _shift(red: Array, green: Array, blue: Array, turn: Any, saturate: Any, brighten: Any) -> None:
    """Do OpenCV's arithmetic of 12 fractional bits in float32, which holds all of its numbers exactly."""
    zero, one, top = float32(0), float32(1), float32(255)
    for i in range(len(red)):
        r, g, b = float32(red[i]), float32(green[i]), float32(blue[i])
        high, low = r if r > g else g, r if r < g else g
        high, low = high if high > b else b, low if low < b else b
        span = high - low
        lean = g - b if high == r else b - r + float32(2) * span if high == g else r - g + float32(4) * span
        hue = _quotient(lean, float32(30 << 12), span if span > 0 else one)
        hue = _wrapped((hue + float32(180) if hue < 0 else hue) + turn)
        saturation = _quotient(span, float32(255 << 12), high if high > 0 else one)
        value = clamp(high + brighten, zero, top)
        chroma = value * clamp(saturation + saturate, zero, top) if saturation > 0 else zero
        red[i] = stored(value - _drop(hue + float32(150), chroma), red)
        green[i] = stored(value - _drop(hue + float32(90), chroma), red)
        blue[i] = stored(value - _drop(hue + float32(30), chroma), red)


@inlined
def _quotient(value: Any, scale: Any, divisor: Any) -> Any:
    return np.floor(value * np.rint(scale / divisor) * float32(2**-12) + float32(0.5))


@inlined
def _wrapped(hue: Any) -> Any:
    return hue - float32(180) if hue >= 180 else hue


@inlined
def _drop(phase: Any, chroma: Any) -> Any:
    """Return how far below the value a channel is, whose hue is so far past where it starts to fall."""
    fall = clamp(float32(60) - abs(_wrapped(phase) - float32(60)), float32(0), float32(30))
    return np.floor((chroma * fall + float32(30 * 255 - 0.5)) * float32(1 / (30 * 255)))
