"""The numba loops for `Blur` and `Sharpen`.

Both treat a band of rows as one long line, so that narrow images fill the vectors too.
"""

from typing import Any

import numpy as np
from numba import float32
from numba import uint64 as u

from ..inplace_ops import Backend
from .colour import blend
from .jit import Array, clamp, contracted, entry_point, exact, fma, holds_bytes, inlined, stored, white

#: About how many pixels a band has.
_BAND = 2048
#: Weights below these are left out. Together they move a byte by 0.1, and a float by 1e-6, at the most.
_FAINT_FOR_BYTES, _FAINT = 3e-5, 3e-8


@entry_point
def blur(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, kernels: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    for b in range(first, last):
        if not chosen[b]:
            continue
        height, width = sizes[0, b], sizes[1, b]
        faint = _FAINT_FOR_BYTES if holds_bytes(data) else _FAINT
        down, across = _reach(kernels[b, 0], faint), _reach(kernels[b, 1], faint)
        stride = width + 2 * across
        rows = max(1, _BAND // stride)
        padded = np.empty((height + 2 * down) * stride, np.float32)
        tall, wide = np.empty(rows * stride, np.float32), np.empty(rows * stride, np.float32)
        for c in range(channels):
            plane = data[offsets[b] + c * height * width :]
            _mirror(plane, height, width, down, across, padded)
            for y in range(0, height, rows):
                count = min(rows, height - y)
                _convolve(padded, (y + down) * stride, stride, kernels[b, 0], down, tall, count * stride)
                _convolve(tall, across, 1, kernels[b, 1], across, wide, count * stride - 2 * across)
                for row in range(count):
                    to, at = u((y + row) * width), u(row * stride)
                    for x in range(u(width)):
                        value = wide[at + x]
                        plane[to + x] = stored(value + float32(0.5) if holds_bytes(data) else value, data)


@exact
def _reach(weights: Array, faint: float) -> int:
    reach = len(weights) - 1
    while reach and weights[reach] < faint:
        reach -= 1
    return reach


@exact
def _mirror(plane: Array, height: int, width: int, down: int, across: int, padded: Array) -> None:
    for y in range(-down, height + down):
        at, to = min(abs(y), 2 * height - 2 - y) * width, (y + down) * (width + 2 * across) + across
        for x in range(u(width)):
            padded[u(to) + x] = plane[u(at) + x]
        for x in range(1, across + 1):
            padded[u(to - x)], padded[u(to + width - 1 + x)] = plane[u(at + x)], plane[u(at + width - 1 - x)]


@contracted
def _convolve(values: Array, at: int, apart: int, weights: Array, reach: int, out: Array, count: int) -> None:
    """Convolve four taps at a time, which quarters the passes over `out`."""
    for k in range(-reach, reach + 1, 4):
        (a, wa), (b, wb) = _tap(k, at, apart, weights, reach), _tap(k + 1, at, apart, weights, reach)
        (c, wc), (d, wd) = _tap(k + 2, at, apart, weights, reach), _tap(k + 3, at, apart, weights, reach)
        for i in range(u(count)):
            total = wa * values[a + i] + wb * values[b + i] + wc * values[c + i] + wd * values[d + i]
            out[i] = total if k == -reach else out[i] + total


@inlined
def _tap(k: int, at: int, apart: int, weights: Array, reach: int) -> tuple[Any, Any]:
    return u(at + min(k, reach) * apart), float32(weights[abs(k)] if k <= reach else 0.0)


@entry_point
def sharpen(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, factors: Array,
    backend: int, colours: int, first: int, last: int,
) -> None:  # fmt: skip
    for b in range(first, last):
        if not chosen[b]:
            continue
        width, area = sizes[1, b], sizes[0, b] * sizes[1, b]
        band, rest = max(1, _BAND // width) * width, float32(1 - factors[b])
        before, columns = np.empty(area, data.dtype), np.empty(band, np.float32)
        smooth = np.empty(band, np.float32)
        for c in range(colours):
            plane = data[offsets[b] + c * area : offsets[b] + (c + 1) * area]
            for i in range(area):
                before[i] = plane[i]
            for start in range(0, area, band):
                tile = plane[start : start + band]
                _smooth(before, width, start, len(tile), columns, smooth)
                if backend != Backend.V2:
                    blend(tile, smooth, factors[b], backend)
                    continue
                for i in range(len(tile)):
                    value = fma(rest, smooth[i] - float32(tile[i]), float32(tile[i]))
                    tile[i] = stored(clamp(value, float32(0), white(data)), data)


@exact
def _smooth(plane: Array, width: int, start: int, count: int, columns: Array, out: Array) -> None:
    """Smooth whole rows from `start` on. The image's outermost pixels stay as they are."""
    begin, end = max(start, width) - start, min(start + count, len(plane) - width) - start
    inner, at, to = max(end - begin, 0), u(start + begin), u(begin)
    for i in range(u(inner)):
        columns[i] = (
            float32(plane[at - u(width) + i]) + float32(plane[at + i]) + float32(plane[at + u(width) + i])
        )
    for i in range(u(max(inner - 2, 0))):
        total = (
            columns[i] + columns[i + u(1)] + columns[i + u(2)] + float32(4) * float32(plane[at + i + u(1)])
        )
        value = total * float32(1 / 13)
        out[to + i + u(1)] = np.rint(value) if holds_bytes(plane) else value
    for row in range(0, count, width):
        for x in range(row, row + width, width - 1 if begin <= row < end else 1):
            out[u(x)] = plane[u(start + x)]
