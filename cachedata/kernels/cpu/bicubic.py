"""The numba loops that interpolate bytes bicubically: PIL's `Warp`, and a window that scales one axis.

Their weights are 16-bit, since processors multiply and add two of those in one instruction.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, types, uint8, uint32
from numba import uint64 as u
from numba.core import cgutils
from numba.extending import intrinsic

from . import simd
from .finish import Channels, finish
from .jit import Array, allocating, contracted, entry_point, exact
from .simd import GROUP, MAX_INTERLEAVED, WIDTH, Block

#: How many times a warp's frame repeats the image's edge.
_MARGIN = 2
#: A weight's fractional bits. The smaller weights of a reduction have more, up to as many as PIL's.
FEWEST_BITS, MOST_BITS = 14, 22
#: The bytes of a vector, and the index by which `simd._select` picks a zero for one.
_BYTES = _ZERO = 2 * WIDTH
_INT16, _INT32, _INDEX = ir.IntType(16), ir.IntType(32), types.int64
_SUMS = ir.VectorType(_INT32, 8)


@entry_point
def warp(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, numbers: Array,
    fill: Array, first: int, last: int,
) -> None:  # fmt: skip
    """As in warp.py, the image is first copied into a frame, with a pixel's channels in one 32-bit word."""
    for b in range(first, last):
        m = numbers[b]
        height, width, out_height, out_width = int(m[9]), int(m[10]), int(m[11]), int(m[12])
        if not chosen[b] or min(height, width, out_height, out_width) == 0:
            continue
        stride, area, image = sizes[1, b], sizes[0, b] * sizes[1, b], data[offsets[b] :]
        frame = np.empty((height + 2 * _MARGIN) * (width + 2 * _MARGIN), np.uint32)
        _frame(image, area, stride, channels, height, width, frame)
        indices, parts = np.empty(out_width, np.int32), np.empty((2, out_width), np.float32)
        across, down = np.empty(2 * out_width, np.int32), np.empty(4 * out_width, np.float32)
        words = np.empty(out_width, np.uint32)
        for y in range(out_height):
            _locate(m, y, indices, parts)
            _weigh(parts[0], parts[1], across, down)
            _interpolate_row(frame, indices, across, down, width + 2 * _MARGIN, words)
            for c in range(channels):
                _unpack(words, uint32(8 * c), indices, fill[c], image[c * area + y * stride :])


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


@contracted
def _weigh(right: Array, below: Array, across: Array, down: Array) -> None:
    """Work out cubic convolution with a = -1: two pairs of weights for the columns, and four for the rows."""
    one, half, unit, count = float32(1), float32(0.5), float32(1 << FEWEST_BITS), u(len(right))
    for i in range(count):
        t, rest = right[i], one - right[i]
        before, after = -int32(t * rest * rest * unit + half), -int32(t * t * rest * unit + half)
        third = int32(t * (one + t * rest) * unit + half)
        second = (1 << FEWEST_BITS) - before - after - third  # So a flat region keeps its level.
        across[i], across[count + i] = second << 16 | before & 0xFFFF, after << 16 | third
    for i in range(count):
        t, rest = below[i], one - below[i]
        down[i], down[count + i] = -t * rest * rest, rest * (one + t * rest)
        down[u(2) * count + i], down[u(3) * count + i] = t * (one + t * rest), -t * t * rest


@exact
def _interpolate_row(
    frame: Array, indices: Array, across: Array, down: Array, stride: int, out: Array
) -> None:
    for i in range(len(indices)):
        out[i] = _interpolate(frame, across, down, max(indices[i], 0), stride, i, len(indices))


@exact
def _unpack(words: Array, shift: Any, indices: Array, fill: int, out: Array) -> None:
    for i in range(len(indices)):
        out[i] = uint8(uint32(words[i]) >> (shift & uint32(31))) if indices[i] >= 0 else fill


@entry_point
def resample(
    source: Array, offsets: Array, sizes: Array, planes: int, interleaved: Channels, geometry: Array,
    formula: Any, table: Any, out: Array, out_offsets: Array, planar: bool, streams: bool,
    first: int, last: int,
) -> None:  # fmt: skip
    """Run windows that leave the rows or the columns at their scale. finish.py has the conventions."""
    n = len(interleaved)
    line = np.empty((geometry[5, 1, first:last].max() + GROUP) * n + WIDTH, np.uint8)
    across = 1 if planar else n * planes
    for b in range(first, last):
        height, width, stride = geometry[5, 0, b], geometry[5, 1, b], sizes[1, b] * n
        extent, apart = geometry[1, 1, b], height * width if planar else 1
        axis = int(extent != geometry[2, 1, b])
        starts, counts, weights, bits = _taps(geometry, axis, b)
        grouped, padded = (
            _in_groups(weights, axis),
            np.empty((extent + weights.shape[1]) * n + WIDTH, np.uint8),
        )
        origin, step = geometry[3, 1 - axis, b], geometry[4, 1 - axis, b]
        for plane in range(planes):
            corner = offsets[b] + (plane * sizes[0, b] + geometry[0, 0, b]) * stride + geometry[0, 1, b] * n
            for y in range(height):
                start, direction = 0, 1
                if axis:
                    row = corner + (origin + step * y) * stride
                    _along_row(
                        source,
                        row,
                        2 * step * stride,
                        extent * n,
                        padded,
                        starts,
                        grouped,
                        bits,
                        interleaved,
                        line,
                    )
                else:
                    start, direction = (step < 0) * (width - 1) * n, step
                    row = corner + starts[y] * stride + origin * n - start
                    _down_columns(source, row, stride, weights[y], counts[y], bits, width * n, line)
                block = Block(
                    1, width, start, 0, 0, out_offsets[b] + plane * apart + y * width * across, 0, apart
                )
                finish(line, block, direction, interleaved, plane, across, formula, table, out, streams)
    simd.fence()


@allocating
def _taps(geometry: Array, axis: int, b: int) -> tuple[Array, Array, Array, int]:
    """Return each output's first source pixel, how many it blends, their weights, and the bits of those.

    Zeros pad the outputs to whole groups, and the weights to whole pairs.
    """
    extent, scaled = geometry[1, axis, b], geometry[2, axis, b]
    origin, step, size = geometry[3, axis, b], geometry[4, axis, b], geometry[5, axis, b]
    ratio, bits = extent / scaled, FEWEST_BITS
    while bits < MOST_BITS and extent >= scaled << (bits + 1 - FEWEST_BITS):
        bits += 1
    reach, shrink = 2 * max(ratio, 1.0), 1 / max(ratio, 1.0)
    most, outputs = min(int(np.ceil(2 * reach)), extent), -(-size // GROUP) * GROUP
    starts, counts = np.zeros(outputs, np.int64), np.zeros(outputs, np.int64)
    weights, exactly = np.zeros((outputs, most + most % 2), np.int16), np.empty(most)
    for i in range(u(size)):
        centre = (origin + step * np.int64(i) + 0.5) * ratio
        low = max(int(centre - reach + 0.5), 0)
        starts[i], counts[i] = low, min(int(centre + reach + 0.5), extent, low + most) - low
        total = 0.0
        for k in range(counts[i]):
            x = abs(low + k + 0.5 - centre) * shrink
            far = min(((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
            exactly[u(k)] = (1.5 * x - 2.5) * x * x + 1 if x < 1 else far
            total += exactly[u(k)]
        for k in range(u(counts[i])):
            weights[i, k] = np.rint(exactly[k] * ((1 << bits) / total))
    return starts, counts, weights, bits


@allocating
def _in_groups(weights: Array, axis: int) -> Array:
    """Return the weights as [group, pair, pixel, channel, 2], or no group for the rows."""
    groups, pairs = axis * len(weights) // GROUP, weights.shape[1] // 2
    grouped = np.empty((groups, pairs, GROUP, MAX_INTERLEAVED, 2), np.int16)
    for i in range(u(groups * GROUP)):
        for k in range(u(2 * pairs)):
            for c in range(u(MAX_INTERLEAVED)):
                grouped[i // u(GROUP), k // u(2), i % u(GROUP), c, k % u(2)] = weights[i, k]
    return grouped


@exact
def _along_row(
    source: Array, row: int, lead: int, count: int, padded: Array, starts: Array, weights: Array, bits: int,
    interleaved: Channels, line: Array,
) -> None:  # fmt: skip
    for i in range(u(count)):  # Vectors read past the row's end.
        padded[i] = source[u(row) + i]
    pairs, outputs, ahead = weights.shape[1], len(starts), row + lead
    # A constant number of pairs lets the compiler unroll them.
    if pairs == 2:
        _blend_columns(line, padded, starts, weights, source, interleaved, outputs, 2, bits, ahead)
    elif pairs == 3:
        _blend_columns(line, padded, starts, weights, source, interleaved, outputs, 3, bits, ahead)
    else:
        _blend_columns(line, padded, starts, weights, source, interleaved, outputs, pairs, bits, ahead)


@exact
def _down_columns(
    source: Array, row: int, stride: int, weights: Array, taps: int, bits: int, count: int, line: Array
) -> None:
    if count >= _BYTES:
        _blend_rows(line, source, weights, row, stride, taps, bits, count)
        return
    for i in range(count):
        total = 1 << (bits - 1)
        for k in range(taps):
            total += source[row + k * stride + i] * np.int64(weights[k])
        line[i] = min(max(total >> bits, 0), 255)


def _join(builder: Any, low: Any, high: Any) -> Any:
    picks = list(range(2 * low.type.count))
    return builder.shuffle_vector(low, high, ir.VectorType(_INT32, len(picks))(picks))


def _pair_sums(context: Any, builder: Any, values: Any, picks: list[int], weights: Any) -> Any:
    """Pick 16 of a vector's bytes, multiply them by 16-bit weights, and add up each two neighbours."""
    words = ir.VectorType(_INT16, WIDTH)
    widened = simd._select(builder, values, [each for pick in picks for each in (pick, _ZERO)])
    factors = builder.bitcast(widened, words), builder.bitcast(weights, words)
    if "+avx2" in context.codegen().magic_tuple()[2].split(","):  # LLVM does not always find it.
        return simd._call(builder, "x86.avx2.pmadd.wd", _SUMS, *factors)
    products = builder.mul(*(builder.sext(each, simd._INTS) for each in factors))
    return builder.add(*(simd._select(builder, products, list(range(odd, WIDTH, 2))) for odd in (0, 1)))


def _two_pixels(n: int, first: int = 0) -> list[int]:
    """Return the picks that pair the channels of two pixels, in each half of a vector."""
    return [
        half + (first + k) * n + c if c < n else _ZERO
        for half in (0, WIDTH)
        for c in range(4)
        for k in (0, 1)
    ]


def _as_bytes(builder: Any, sums: Any) -> Any:
    for name, limit in (("smax", 0), ("smin", 255)):
        sums = simd._call(builder, f"{name}.v{sums.type.count}i32", sums.type, sums, sums.type(limit))
    return builder.trunc(sums, ir.VectorType(ir.IntType(8), sums.type.count))


def _rounding(builder: Any, bits: Any) -> tuple[Any, Any]:
    """Return half a level, and the shift that leaves levels."""
    one = builder.insert_element(_SUMS(None), builder.trunc(bits, _INT32), _INT32(0))
    shift = simd._select(builder, one, [0] * _SUMS.count)
    return builder.shl(_SUMS(1), builder.sub(shift, _SUMS(1))), shift


@intrinsic
def _interpolate(
    typing: Any, frame: Any, across: Any, down: Any, at: Any, stride: Any, i: Any, count: Any
) -> Any:
    """Return the word that the 4 x 4 from `frame[at]` on give, by the weights of `_weigh` for pixel `i`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        frame, across, down = simd._arrays(context, builder, signature, arguments, 3)
        at, stride, i, count = arguments[3:]
        places = [simd._plus(builder, i, count, k) for k in range(4)]
        floats, pixels = ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.IntType(8), _BYTES)
        # PIL truncates in float64. The margin keeps float32 from ending just below a whole number.
        total = floats(1e-4 * (1 << FEWEST_BITS))
        for rows in (0, 1), (2, 3):
            words = _join(builder, *(frame.load(simd._plus(builder, at, stride, k), 4) for k in rows))
            values = builder.bitcast(words, pixels)
            sums = (
                _pair_sums(context, builder, values, _two_pixels(4, 2 * k), across.broadcast(places[k], 8))
                for k in (0, 1)
            )
            shares = _join(builder, *(down.broadcast(places[k], 4) for k in rows))
            total = simd._fma(builder, builder.sitofp(builder.add(*sums), floats), shares, total)
        total = builder.fadd(*(simd._select(builder, total, [*range(k, k + 4)]) for k in (0, 4)))
        levels = builder.fptosi(total, ir.VectorType(_INT32, 4))
        return builder.bitcast(_as_bytes(builder, builder.ashr(levels, levels.type(FEWEST_BITS))), _INT32)

    return types.uint32(frame, across, down, *[_INDEX] * 4), generate


@intrinsic
def _blend_columns(
    typing: Any, out: Any, values: Any, starts: Any, weights: Any, wanted: Any, interleaved: Any,
    count: Any, pairs: Any, bits: Any, ahead: Any,
) -> Any:  # fmt: skip
    """Do as `simd.blend_columns` does, for bytes. It prefetches the row at `wanted[ahead]`."""
    n = len(interleaved)
    used = [pixel * MAX_INTERLEAVED + c for pixel in range(GROUP) for c in range(n)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, values, starts, weights, wanted = simd._arrays(context, builder, signature, arguments, 5)
        count, pairs, bits, ahead = arguments[6:]
        half, shift = _rounding(builder, bits)
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(GROUP)) as (x, _):
            firsts = [builder.mul(starts.scalar(simd._plus(builder, x, k)), x.type(n)) for k in range(GROUP)]
            wanted.prefetch(builder.add(ahead, firsts[0]))
            group = builder.mul(builder.mul(x, pairs), x.type(2 * MAX_INTERLEAVED))
            totals = [cgutils.alloca_once_value(builder, half) for _ in range(GROUP // 2)]
            with cgutils.for_range(builder, pairs) as loop:
                pixels = [values.load(simd._plus(builder, at, loop.index, 2 * n), WIDTH) for at in firsts]
                for k, total in enumerate(totals):
                    at = simd._plus(builder, simd._plus(builder, group, loop.index, 2 * WIDTH), k * WIDTH)
                    two = _join(builder, *pixels[2 * k : 2 * k + 2])
                    sums = _pair_sums(context, builder, two, _two_pixels(n), weights.load(at, WIDTH))
                    builder.store(builder.add(builder.load(total), sums), total)
            result = _as_bytes(
                builder, _join(builder, *(builder.ashr(builder.load(t), shift) for t in totals))
            )
            out.store(
                builder.mul(x, x.type(n)), simd._select(builder, result, (used + [WIDTH] * WIDTH)[:WIDTH])
            )

    return types.void(out, values, starts, weights, wanted, interleaved, *[_INDEX] * 4), generate


@intrinsic
def _blend_rows(
    typing: Any, out: Any, source: Any, weights: Any, row: Any, stride: Any, taps: Any, bits: Any, count: Any
) -> Any:
    """Do as `simd.blend_rows` does, for bytes. `weights` is padded to whole pairs."""
    # Bytes shuffle quickly only within 128 bits. Each of these four vectors has four columns of either half.
    columns = [[half + 4 * k + x for half in (0, WIDTH) for x in range(4)] for k in range(4)]
    places = [column for each in columns for column in each]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, source, weights = simd._arrays(context, builder, signature, arguments, 3)
        row, stride, taps, bits, count = arguments[3:]
        (half, shift), last = _rounding(builder, bits), simd._plus(builder, taps, -1)
        with simd._spans(builder, count, _BYTES) as x:
            totals = [cgutils.alloca_once_value(builder, half) for _ in columns]
            with cgutils.for_range_slice(builder, taps.type(0), taps, taps.type(2)) as (k, _):
                at = builder.add(builder.add(row, x), builder.mul(k, stride))
                below = builder.select(builder.icmp_signed("<", k, last), builder.add(at, stride), at)
                source.prefetch(builder.add(at, builder.mul(taps, stride)))
                upper, lower = source.load(at, _BYTES), source.load(below, _BYTES)
                pair = simd._select(builder, weights.load(k, 2), [0, 1] * _SUMS.count)
                for side in (0, 1):
                    picks = [h + 8 * side + c + r for h in (0, WIDTH) for c in range(8) for r in (0, _BYTES)]
                    mixed = builder.shuffle_vector(upper, lower, ir.VectorType(_INT32, _BYTES)(picks))
                    for part, total in enumerate(totals[2 * side : 2 * side + 2]):
                        own = [h + 8 * part + c for h in (0, WIDTH) for c in range(8)]
                        sums = _pair_sums(context, builder, mixed, own, pair)
                        builder.store(builder.add(builder.load(total), sums), total)
            levels = simd._joined(builder, *(builder.ashr(builder.load(total), shift) for total in totals))
            out.store(
                x, simd._select(builder, _as_bytes(builder, levels), [*map(places.index, range(_BYTES))])
            )

    return types.void(out, source, weights, *[_INDEX] * 5), generate
