"""The numba loops for windows that blend pixels. finish.py has the conventions."""

from typing import Any

import numpy as np
from numba import float32
from numba import uint64 as u

from ..primitives import SUPPORTS, Filter
from . import simd
from .finish import Channels, finish
from .jit import Array, allocating, entry_point, exact, fma, inlined
from .simd import BLOCK, GROUP, MAX_INTERLEAVED, WIDTH, Block


@entry_point
def resample(
    tabulated: Array, source: Array, offsets: Array, sizes: Array, planes: int, interleaved: Channels,
    geometry: Array, filter: int, border: int, fill: Array, formula: Any, table: Any,
    out: Array, out_offsets: Array, planar: bool, streams: bool, first: int, last: int,
) -> None:  # fmt: skip
    """Run a window a row at a time: down the columns, then along the row.

    `tabulated` is what `taps.tabulated` returns, or empty.
    """
    n = len(interleaved)
    tall = np.zeros(geometry[1, 1, first:last].max() * n + MAX_INTERLEAVED, np.float32)
    line = np.empty((geometry[5, 1, first:last].max() + GROUP) * n + WIDTH, source.dtype)
    across = 1 if planar else n * planes
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        extent, apart = geometry[1, 1, b], height * width if planar else 1
        if len(tabulated):
            row_starts, row_counts, row_weights = _listed_taps(tabulated[0, b], height)
            starts, _, weights = _listed_taps(tabulated[1, b], width)
        else:
            row_starts, row_counts, row_weights = _taps(geometry, 0, b, filter)
            starts, _, weights = _taps(geometry, 1, b, filter)
        starts, weights = _in_groups(starts, weights, extent, n)
        for plane in range(planes):
            corner = offsets[b] + (plane * sizes[0, b] + geometry[0, 0, b]) * stride + geometry[0, 1, b] * n
            for y in range(height):
                row, to = corner + row_starts[y] * stride, out_offsets[b] + plane * apart + y * width * across
                _blend_rows(source, row, stride, row_weights, y, row_counts[y], tall, extent * n)
                # The planes take turns to prefetch their next `n` rows.
                wanted, pace = (out_offsets[b], 0) if streams else (to + y % n * apart + width * across, n)
                _blend_columns(line, tall, starts, weights, out, interleaved, wanted, pace)
                block = Block(1, width, 0, 0, 0, to, 0, apart)
                finish(line, block, 1, interleaved, plane, across, formula, table, out, streams)
    simd.fence()


@allocating
def _taps(geometry: Array, axis: int, b: int, filter: int) -> tuple[Array, Array, Array]:
    """Return, for each output along an axis, its first source pixel, how many it blends, and the weights."""
    extent, scaled = geometry[1, axis, b], geometry[2, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    ratio = extent / scaled
    stretch = max(ratio, 1.0)
    reach = 0.5 if extent == scaled else stretch * SUPPORTS[filter]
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
            elif filter != Filter.BICUBIC:
                weight = _windowed_sinc(np.pi * max(x, 1e-9), filter)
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
def _listed_taps(table: Array, size: int) -> tuple[Array, Array, Array]:
    starts, counts, most = np.empty(size, np.int64), np.empty(size, np.int64), 1
    for i in range(size):
        starts[i], counts[i] = table[i, 0], table[i, 1]
        most = max(most, counts[i])
    weights = np.empty((size, most), np.float32)
    for i in range(size):
        for k in range(most):
            weights[i, k] = table[i, 2 + k]
    return starts, counts, weights


@exact
def _windowed_sinc(angle: float, filter: int) -> float:
    if filter == Filter.HAMMING:
        return np.sin(angle) / angle * (0.54 + 0.46 * np.cos(angle))
    third = np.sin(angle / 3)  # The sine of the whole angle follows from it.
    return 3 * third * third * (3 - 4 * third * third) / (angle * angle)


@allocating
def _in_groups(starts: Array, weights: Array, extent: int, n: int) -> tuple[Array, Array]:
    """Regroup taps for `blend_columns`: starts in elements, and as many for each pixel, all in the box."""
    size, most = weights.shape
    groups = -(-size // GROUP)
    firsts, grouped = np.zeros(groups * GROUP, np.int64), np.zeros((groups, most, WIDTH), np.float32)
    for i in range(u(size)):
        start = min(starts[i], extent - most)
        firsts[i], late = start * n, starts[i] - start
        for k in range(most - late):
            for c in range(u(MAX_INTERLEAVED)):
                grouped[i // u(GROUP), u(late + k), i % u(GROUP) * u(MAX_INTERLEAVED) + c] = weights[i, u(k)]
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
    line: Array,
    tall: Array,
    starts: Array,
    weights: Array,
    out: Array,
    interleaved: Channels,
    wanted: int,
    pace: int,
) -> None:
    count, taps = len(starts), weights.shape[1]
    # A constant number of taps lets the compiler unroll them. Scales up to 2 need no more than 4.
    if taps == 2:
        simd.blend_columns(line, tall, starts, weights, out, interleaved, count, 2, wanted, pace)
    elif taps == 3:
        simd.blend_columns(line, tall, starts, weights, out, interleaved, count, 3, wanted, pace)
    elif taps == 4:
        simd.blend_columns(line, tall, starts, weights, out, interleaved, count, 4, wanted, pace)
    else:
        simd.blend_columns(line, tall, starts, weights, out, interleaved, count, taps, wanted, pace)
