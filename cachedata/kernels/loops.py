"""The numba loops: they read straight from the store and write straight into the batch, without the GIL.

They all live in this one file because numba's disk cache notices changes only to the file that holds the
entry point. They are serial, and run from plain threads: numba's own thread pools do not survive a fork.

Conventions:
- An image is `planes` planes of `len(lanes)` interleaved channels: one plane for HWC, one lane for CHW.
  `lanes` is a tuple only so that its length is a constant at compile time.
- Inner loops index with unsigned numbers. Signed ones bring a wraparound check that stops vectorization.
- At most one of `formula` and `table` is not None; numba compiles just that branch.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, njit, types
from numba import uint64 as u
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from .primitives import Border, Filter

Array = np.ndarray
Lanes = tuple[int, ...]

#: The most interleaved channels, and the width of `_blend`'s vectors.
MAX_LANES = 4
#: Elements that `gather` collects before finishing them: few enough to stay in the L1 cache.
_BLOCK = 8192

# A child forked while another thread compiles would inherit the lock, held for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)

_exact = njit(nogil=True, error_model="numpy")
_contracted = njit(nogil=True, error_model="numpy", fastmath={"contract"})


def _entry_point(loop: Callable[..., None]) -> Callable[..., None]:
    try:
        return njit(nogil=True, error_model="numpy", cache=True)(loop)
    except RuntimeError:  # No cache folder is writable.
        return _exact(loop)


@_entry_point
def gather(
    source: Array, offsets: Array, sizes: Array, planes: int, lanes: Lanes,
    geometry: Array, filter: int, border: int, fill: Array, formula: Any, table: Any,
    out: Array, out_offsets: Array, planar: bool, first: int, last: int,
) -> None:  # fmt: skip
    """Windows in which each output pixel is one source pixel, or the fill."""
    n = len(lanes)
    tallest, widest = geometry[5, 0, first:last].max(), geometry[5, 1, first:last].max()
    rows, columns = np.empty(tallest, np.int64), np.empty(widest, np.int64)
    block = np.zeros(max(_BLOCK, widest * n), source.dtype)
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        if height == 0 or width == 0:
            continue
        _locate(rows, geometry, 0, b, filter, border)
        left, right = _locate(columns, geometry, 1, b, filter, border)
        step, area = geometry[4, 1, b], height * width
        contiguous = (
            filter == Filter.NONE and border == Border.NONE
            and step == 1 and geometry[4, 0, b] == 1 and width == sizes[1, b]
        )  # fmt: skip
        rows_per_block = len(block) // (width * n)
        for plane in range(planes):
            base, to = offsets[b] + plane * sizes[0, b] * stride, out_offsets[b] + plane * area
            if contiguous:
                _finish(
                    source,
                    base + rows[0] * stride,
                    lanes,
                    plane,
                    formula,
                    table,
                    out,
                    to,
                    area,
                    0,
                    area,
                    planar,
                )
                continue
            for top in range(0, height, rows_per_block):
                count = min(rows_per_block, height - top)
                for y in range(count):
                    if rows[top + y] >= 0:
                        row = base + rows[top + y] * stride
                        _copy_row(source, row, columns, width, left, right, step, lanes, block, y * width * n)
                _finish(
                    block, 0, lanes, plane, formula, table, out, to, area, top * width, count * width, planar
                )
        if border == Border.CONSTANT:
            _paint_border(out, out_offsets[b], rows, height, width, left, right, fill, planar)


@_entry_point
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
            to = out_offsets[b] + plane * height * width
            for y in range(height):
                row = corner + row_starts[y] * stride
                _blend_rows(source, row, stride, row_weights, y, row_counts[y], tall, geometry[1, 1, b] * n)
                _blend_columns(tall, starts, counts, weights, whole_numbers, lanes, line)
                if whole_numbers:
                    for i in range(u(width * n)):
                        line[i] = np.floor(min(max(line[i], float32(0)), float32(255)) + float32(0.5))
                _finish(
                    line, 0, lanes, plane, formula, table, out, to, height * width, y * width, width, planar
                )


@_exact
def _finish(
    values: Array, at: int, lanes: Lanes, plane: int, formula: Any, table: Any,
    out: Array, to: int, area: int, pixel: int, count: int, planar: bool,
) -> None:  # fmt: skip
    """Writes `count` interleaved pixels into the image at `to`, starting at its `pixel`."""
    n = len(lanes)
    start, first = u(at), u(to + pixel)
    if formula is not None:
        # Held in locals, since the compiler cannot know that writing `out` leaves `formula` alone.
        terms = (
            _terms(formula, plane),
            _terms(formula, plane + min(1, n - 1)),
            _terms(formula, plane + min(2, n - 1)),
            _terms(formula, plane + n - 1),
        )
        for x in range(u(count)):
            for c in range(n):
                factor, divisor, mean, std = terms[c]
                value = float32(values[start + x * u(n) + u(c)])
                out[first + u(c * area) + x] = (value * factor / divisor - mean) / std
    elif table is not None:
        for x in range(u(count)):
            for c in range(n):
                out[first + u(c * area) + x] = table[u(plane + c), u(values[start + x * u(n) + u(c)])]
    elif planar:
        for x in range(u(count)):
            for c in range(n):
                out[first + u(c * area) + x] = values[start + x * u(n) + u(c)]
    else:
        first = u(to + pixel * n)
        for i in range(u(count * n)):
            out[first + i] = values[start + i]


@_exact
def _terms(formula: Array, channel: int) -> tuple[Any, Any, Any, Any]:
    return formula[channel, 0], formula[channel, 1], formula[channel, 2], formula[channel, 3]


@_exact
def _locate(places: Array, geometry: Array, axis: int, b: int, filter: int, border: int) -> tuple[int, int]:
    """Finds each output pixel's source along one axis (-1: the fill). Returns the run that is a plain copy."""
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


@_exact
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


@_exact
def _copy_row(
    source: Array, row: int, columns: Array, width: int, left: int, right: int, step: int, lanes: Lanes,
    block: Array, at: int,
) -> None:  # fmt: skip
    n = len(lanes)
    if left < right:
        start, to = u(row + columns[left] * n), u(at + left * n)
        if step == 1:
            for i in range(u((right - left) * n)):
                block[to + i] = source[start + i]
        else:
            for x in range(u(right - left)):
                for c in range(n):
                    block[to + x * u(n) + u(c)] = source[start - x * u(n) + u(c)]
    for begin, end in ((0, left), (right, width)):
        for x in range(u(begin), u(end)):
            if columns[x] >= 0:
                for c in range(n):
                    block[u(at + c) + x * u(n)] = source[u(row + columns[x] * n + c)]


@_exact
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
    step = 1 if planar else len(fill)
    for c in range(len(fill)):
        colour = fill[c]
        for y in range(height):
            row = u(at + (c * height * width if planar else c) + y * width * step)
            for x in range(u(left if rows[y] >= 0 else right)):
                out[row + x * u(step)] = colour
            for x in range(u(right), u(width)):
                out[row + x * u(step)] = colour


@_exact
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


@_contracted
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


@_exact
def _blend_columns(
    tall: Array, starts: Array, counts: Array, weights: Array, padded: bool, lanes: Lanes, line: Array
) -> None:
    n, most = len(lanes), weights.shape[1]
    # A constant number of taps lets the compiler unroll them. Scales up to 2 need no more than 4.
    if padded and most == 2:
        for x in range(len(starts)):
            _blend(line, x * n, tall, starts[u(x)] * n, n, weights, x * 2, 2)
    elif padded and most == 3:
        for x in range(len(starts)):
            _blend(line, x * n, tall, starts[u(x)] * n, n, weights, x * 3, 3)
    elif padded and most == 4:
        for x in range(len(starts)):
            _blend(line, x * n, tall, starts[u(x)] * n, n, weights, x * 4, 4)
    else:
        for x in range(len(starts)):
            _blend(line, x * n, tall, starts[u(x)] * n, n, weights, x * most, counts[u(x)])


@intrinsic
def _blend(
    typing: Any, out: Any, to: Any, values: Any, start: Any, step: Any, weights: Any, first: Any, taps: Any
) -> Any:
    """`out[to:to+4] = sum(weights.flat[first+k] * values[start+k*step:][:4] for k in range(taps))`

    All of a pixel's channels share one vector register, which numba cannot be talked into from Python.
    Spare lanes hold rubbish that the next pixel overwrites, so both arrays need `MAX_LANES` to spare.
    """
    vector = ir.VectorType(ir.FloatType(), MAX_LANES)
    zeros = ir.Constant(ir.VectorType(ir.IntType(32), MAX_LANES), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, to, _, start, step, _, first, taps = arguments

        def pointer(argument: int, index: Any, width: int) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, arguments[argument])
            if context.enable_boundscheck:
                for end in (index, builder.add(index, index.type(width - 1))):
                    cgutils.do_boundscheck(context, builder, end, array.nitems)
            address = builder.gep(array.data, [index])
            return builder.bitcast(address, vector.as_pointer()) if width > 1 else address

        total = cgutils.alloca_once_value(builder, vector([-0.0] * MAX_LANES))
        with cgutils.for_range(builder, taps) as loop:
            place = builder.add(start, builder.mul(loop.index, step))
            pixel = builder.load(pointer(2, place, MAX_LANES), align=4)
            weight = builder.load(pointer(5, builder.add(first, loop.index), 1))
            weight = builder.insert_element(vector(None), weight, ir.IntType(32)(0))
            product = builder.fmul(pixel, builder.shuffle_vector(weight, weight, zeros), flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        builder.store(builder.load(total), pointer(0, to, MAX_LANES), align=4)

    index = types.int64
    return types.void(out, index, values, index, index, weights, index, index), generate
