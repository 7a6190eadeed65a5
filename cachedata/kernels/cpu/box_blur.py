"""The numba loop for `BoxBlur`.

A plane is copied into a frame, so that a narrow box can treat it as one long line and fill the vectors.
"""

from typing import Any

import numpy as np
from numba import uint8, uint16, uint32
from numba import uint64 as u

from .jit import Array, entry_point, exact, inlined

#: The frame's width. A box that reaches further keeps a running sum instead.
_MARGIN = 4


@entry_point
def box_blur(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, boxes: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    """`boxes` is what `BoxBlur.boxes` returns."""
    for b in range(first, last):
        height, width = sizes[0, b], sizes[1, b]
        if not chosen[b] or height * width == 0:
            continue
        stride = width + 2 * _MARGIN
        frames, corner = np.zeros((2, (height + 2 * _MARGIN) * stride), np.uint8), _MARGIN * (stride + 1)
        source, out = frames[0], frames[1]
        for c in range(channels):
            plane = offsets[b] + c * height * width
            _copy(source, corner, stride, data, plane, width, height, width)
            for axis in (1, 0):
                for _ in range(boxes[b, axis, 3]):
                    _blur(source, out, boxes[b, axis], axis, height, width)
                    source, out = out, source
            _copy(data, plane, width, source, corner, stride, height, width)


@exact
def _copy(
    out: Array, to: int, pitch: int, source: Array, at: int, stride: int, rows: int, count: int
) -> None:
    for y in range(rows):
        for x in range(u(count)):
            out[u(to + y * pitch) + x] = source[u(at + y * stride) + x]


@exact
def _blur(source: Array, out: Array, box: Array, axis: int, height: int, width: int) -> None:
    radius, stride = box[0], width + 2 * _MARGIN
    corner, apart = _MARGIN * (stride + 1), 1 if axis else stride
    if radius >= _MARGIN:
        for line in range(height if axis else width):
            _blur_line(
                source, out, box, corner + line * (stride if axis else 1), width if axis else height, apart
            )
        return
    if axis:
        for row in range(corner, corner + height * stride, stride):
            left, right = source[u(row)], source[u(row + width - 1)]
            for x in range(_MARGIN):
                source[u(row - _MARGIN + x)] = left
            for x in range(_MARGIN):
                source[u(row + width + x)] = right
    else:
        bottom = corner + (height - 1) * stride
        _copy(source, corner - stride, -stride, source, corner, 0, radius + 1, width)
        _copy(source, bottom + stride, stride, source, bottom, 0, radius + 1, width)
    # A constant radius lets the compiler unroll the box.
    if radius == 0:
        _blur_all(source, out, box, 0, apart, corner)
    elif radius == 1:
        _blur_all(source, out, box, 1, apart, corner)
    elif radius == 2:
        _blur_all(source, out, box, 2, apart, corner)
    else:
        _blur_all(source, out, box, 3, apart, corner)


@inlined
def _weighted(inside: Any, beside: Any, weight: Any, side_weight: Any) -> Any:
    return uint8(uint32(uint32(inside) * weight + uint32(beside) * side_weight + uint32(1 << 23)) >> 24)


@inlined
def _blur_all(source: Array, out: Array, box: Array, radius: int, apart: int, corner: int) -> None:
    weight, side_weight, reach = uint32(box[1]), uint32(box[2]), u((radius + 1) * apart)
    for i in range(u(len(source) - 2 * corner)):
        at, inside = u(corner) + i - reach, uint16(0)
        for k in range(1, 2 * radius + 2):
            inside = uint16(inside + source[at + u(k * apart)])
        beside = uint16(source[at] + source[at + reach + reach])
        out[u(corner) + i] = _weighted(inside, beside, weight, side_weight)


@exact
def _blur_line(source: Array, out: Array, box: Array, start: int, length: int, apart: int) -> None:
    radius, weight, side_weight, last = box[0], uint32(box[1]), uint32(box[2]), length - 1
    before = np.int64(source[u(start)])
    inside = radius * before + max(radius - last, 0) * np.int64(source[u(start + last * apart)])
    for i in range(min(radius, last) + 1):
        inside += np.int64(source[u(start + i * apart)])
    for i in range(length):
        after = np.int64(source[u(start + min(i + radius + 1, last) * apart)])
        out[u(start + i * apart)] = _weighted(inside, before + after, weight, side_weight)
        before = np.int64(source[u(start + max(i - radius, 0) * apart)])
        inside += after - before
