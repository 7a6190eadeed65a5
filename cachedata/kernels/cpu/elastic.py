"""The numba loops for `Elastic`. Pixels are fetched as in warp.py."""

from typing import Any

import numpy as np
from numba import float32, int32, uint32

from ..elastic import Elastic
from ..inplace_ops import NOISE_ROUNDS
from .jit import Array, clamp, entry_point, exact, holds_bytes, inlined
from .stencil import blur
from .warp import channel_of, fetch, frame_of, interpolate

_FIRST, _SECOND, _THIRD = NOISE_ROUNDS


def elastic(
    data: Array, offsets: Array, sizes: Array, op: Elastic, fill: Array, like: Array, first: int, last: int
) -> None:
    """`like` has the dtype of a frame's words."""
    scales, both = np.array(op.scales, np.float32), np.ones(2, bool)
    for b in (first + np.flatnonzero(op.chosen[first:last])).tolist():
        height, width = sizes[:, b].tolist()
        planes = np.empty(2 * height * width, np.float32)
        _noise(int(op.numbers[b, 0]), int(op.numbers[b, 1]), planes)
        blur(planes, np.array((0, height * width)), sizes[:, [b, b]].copy(), 1, both, op.weights, 0, 2)
        image, shifts = data[offsets[b] :], planes.reshape(2, height, width)
        _displace(image, shifts, scales, op.bilinear, fill, op.fill is not None, like)


@inlined
def _round(x: Any, terms: tuple[int, int]) -> Any:
    return uint32(uint32(x ^ (x >> terms[0])) * terms[1])


@entry_point
def _noise(key: int, other_key: int, out: Array) -> None:
    for i in range(len(out)):
        bits = _round(_round(uint32(_round(uint32(i + key), _FIRST) ^ other_key), _SECOND), _THIRD)
        out[i] = float32(int32(bits >> 8)) * float32(2**-23) - float32(1)


@entry_point
def _displace(
    image: Array, shifts: Array, scales: Array, bilinear: bool, fill: Array, fades_twice: bool, like: Array
) -> None:
    (_, height, width), channels, together = shifts.shape, len(fill), 4 if holds_bytes(image) else 1
    area, border = height * width, np.zeros(channels, image.dtype) if bilinear else fill
    frames = np.empty((-(-channels // together), (height + 3) * (width + 3)), like.dtype)
    for c in range(0, channels, together):
        frame_of(image[c * area :], area, width, height, width, border[c:], False, frames[c // together])
    indices, parts = np.empty(width, np.uint32), np.empty((3, width), np.float32)
    taps = np.empty((4, width), like.dtype)
    for y in range(height):
        _locate(shifts, y, scales, 1.0 if bilinear else 1.5, fades_twice, indices, parts)
        for c in range(channels):
            if c % together == 0:
                fetch(frames[c // together], indices, width, width + 3, bilinear, taps)
            out, shift = image[c * area + y * width :], uint32(8 * (c % together))
            if bilinear:
                interpolate(taps, shift, parts, width, float32(fill[c]), False, out)
            else:
                for i in range(width):
                    out[i] = channel_of(taps[0, i], shift) if holds_bytes(image) else taps[0, i]


@exact
def _locate(
    shifts: Array, y: int, scales: Array, origin: float, fades_twice: bool, indices: Array, parts: Array
) -> None:
    """Locate a row in the frame, where the first pixel is at `origin`."""
    _, height, width = shifts.shape
    across, down, right_end, low_end = shifts[0, y], shifts[1, y], width + 1.0, height + 1.0
    x_scale, y_scale = scales[0], scales[1]
    for i in range(width):
        column = clamp(int32(i) + origin + across[i] * x_scale, 0.0, right_end)
        row = clamp(y + origin + down[i] * y_scale, 0.0, low_end)
        left, top = int32(column), int32(row)
        indices[i], parts[0, i], parts[1, i] = top * int32(width + 3) + left, column - left, row - top
        parts[2, i] = _cover(column, right_end) * _cover(row, low_end) if fades_twice else 1.0


@inlined
def _cover(position: Any, end: Any) -> Any:
    return clamp(position if position < end - position else end - position, 0.0, 1.0)
