"""The numba loop for `Colour`. A sample's operations run tile by tile, so its pixels are read only once."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8

from ..inplace_ops import GREY_WEIGHTS, TO_BYTES, Backend, Op
from .jit import Array, clamp, entry_point, exact, fma, holds_bytes, inlined, reordered, stored, white

#: Pixels that stay in the first-level cache.
_TILE = 2048


@entry_point
def colour(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, programs: Array,
    backend: int, colours: int, first: int, last: int,
) -> None:  # fmt: skip
    other, counts = np.empty(_TILE, np.float32), np.empty((4, 256), np.int32)
    terms, tables = np.empty((colours, 2), np.float64), np.empty((colours, 256), np.uint8)
    for b in range(first, last):
        area, program, slot = sizes[0, b] * sizes[1, b], programs[b], 0
        image = data[offsets[b] : offsets[b] + channels * area].reshape(channels, area)
        while chosen[b] and area and slot < len(program):
            op, end = int(program[slot, 0]), slot + 1
            while end < len(program) and int(program[end, 0]) < Op.CONTRAST:
                end += 1
            if op == Op.CONTRAST:
                terms[0, 0] = _mean_grey(image, colours, backend, other)
            for c in range(colours):
                if op == Op.AUTOCONTRAST:
                    terms[c, 0], terms[c, 1] = _extremes(image[c])
                elif op == Op.EQUALIZE:
                    _equalizer(image[c], counts, tables[c])
            for start in range(0, area, _TILE):
                for index in range(slot, end):
                    op, amount = int(program[index, 0]), program[index, 1]
                    if op != Op.NONE:
                        _apply(op, amount, image, start, colours, backend, terms, tables, other)
            slot = end


@exact
def _apply(
    op: int, amount: float, image: Array, start: int, colours: int, backend: int,
    terms: Array, tables: Array, other: Array,
) -> None:  # fmt: skip
    end = start + _TILE
    if op == Op.HUE:
        red, green, blue = image[0][start:end], image[1][start:end], image[2][start:end]
        if holds_bytes(image) and backend == Backend.PIL:
            _shift_hue(red, green, blue, float32(int(amount * 255) & 255))
        else:
            _turn_hue(red, green, blue, float32(amount))
        for c in range(colours, len(image)):
            image[c][start:end].fill(255)
        return
    if op == Op.SATURATION or op == Op.GREY:
        _grey(image, start, colours, backend, other)
    elif op == Op.BRIGHTNESS or op == Op.CONTRAST:
        other[: image.shape[1] - start].fill(terms[0, 0] if op == Op.CONTRAST else 0.0)
    for c in range(colours):
        tile = image[c][start:end]
        if op == Op.GREY:
            for i in range(len(tile)):
                tile[i] = stored(other[i], tile)
        elif op == Op.POSTERIZE:
            _posterize(tile, int(amount))
        elif op == Op.SOLARIZE:
            threshold = stored(max(amount, 0.0) if holds_bytes(tile) else amount, tile)
            for i in range(len(tile)):
                inverse = uint8(tile[i]) ^ uint8(255) if holds_bytes(tile) else float32(1) - tile[i]
                tile[i] = inverse if tile[i] >= threshold else tile[i]
        elif op == Op.SOLARIZE_ADD:
            added = stored(amount, tile)
            for i in range(len(tile)):
                tile[i] = tile[i] + added if tile[i] < 128 else tile[i]
        elif op == Op.AUTOCONTRAST:
            _stretch(tile, terms[c, 0], terms[c, 1], backend)
        elif op == Op.EQUALIZE:
            table = tables[c]
            for i in range(len(tile)):
                level = table[_level(tile, i)]
                tile[i] = level if holds_bytes(tile) else float32(level) * float32(1 / 255)
        elif op == Op.SATURATION and backend == Backend.OPENCV:
            share, rest = float32(amount), float32(1 - amount)
            for i in range(len(tile)):
                value = np.rint(share * float32(tile[i]) + rest * other[i])
                tile[i] = stored(clamp(value, float32(0), white(tile)), tile)
        else:
            blend(tile, other, amount, backend)


@exact
def blend(tile: Array, other: Array, factor: float, backend: int) -> None:
    """Blend `factor` of the tile with the rest of `other`, in place."""
    share, rest, zero = float32(factor), float32(1 - factor), float32(0)
    if backend == Backend.PIL:
        for i in range(len(tile)):
            value = other[i] + share * (float32(tile[i]) - other[i])
            tile[i] = stored(clamp(value, zero, white(tile)), tile)
    else:
        for i in range(len(tile)):
            value = share * float32(tile[i])
            value = fma(rest, other[i], value) if backend == Backend.V2 else value + rest * other[i]
            tile[i] = stored(clamp(value, zero, white(tile)), tile)


@exact
def _grey(image: Array, start: int, colours: int, backend: int, out: Array) -> int:
    """Write one tile's grey to `out`, and return the tile's length."""
    red = image[0][start : start + _TILE]
    if colours == 1:
        for i in range(len(red)):
            out[i] = red[i]
        return len(red)
    green, blue = image[1][start:], image[2][start:]
    wr, wg, wb = GREY_WEIGHTS[backend, 0], GREY_WEIGHTS[backend, 1], GREY_WEIGHTS[backend, 2]
    half = float32(0.5 if backend in (Backend.PIL, Backend.OPENCV) else 0)
    for i in range(len(red)):
        r, g, b = float32(red[i]) * wr, float32(green[i]), float32(blue[i])
        value = r + g * wg + b * wb if backend == Backend.V1 else fma(b, wb, fma(g, wg, r))
        out[i] = np.floor(value + half) if holds_bytes(image) else value
    return len(red)


@exact
def _mean_grey(image: Array, colours: int, backend: int, grey: Array) -> float:
    total, area = 0.0, image.shape[1]
    for start in range(0, area, _TILE):
        total += _sum(grey, _grey(image, start, colours, backend, grey))
    return np.floor(total / area + 0.5) if backend == Backend.PIL else total / area


@reordered
def _sum(values: Array, count: int) -> Any:
    total = float32(0)
    for i in range(count):
        total += values[i]
    return total


@reordered
def _extremes(plane: Array) -> tuple[Any, Any]:
    low = high = plane[0]
    for i in range(len(plane)):
        low, high = plane[i] if plane[i] < low else low, plane[i] if plane[i] > high else high
    return low, high


@exact
def _stretch(tile: Array, low: float, high: float, backend: int) -> None:
    top, zero, flat = white(tile), float32(0), high == low
    if backend == Backend.PIL:
        scale = 1.0 if flat else 255 / (high - low)
        shift = 0.0 if flat else -low * scale
        for i in range(len(tile)):
            tile[i] = stored(np.float64(tile[i]) * scale + shift, tile)
        return
    span, least = float32(high) - float32(low), zero if flat else float32(low)
    # v1 multiplies and v2 divides. The other of the two is then by one.
    factor = float32(1) / span * top if backend == Backend.V1 and not flat else float32(1)
    divisor = span * float32(1.0 / top) if backend == Backend.V2 and not flat else float32(1)
    for i in range(len(tile)):
        tile[i] = stored(clamp((float32(tile[i]) - least) * factor / divisor, zero, top), tile)


@exact
def _posterize(tile: Array, bits: int) -> None:
    mask, levels = uint8(0xFF00 >> bits), float32(1 << bits)
    for i in range(len(tile)):
        if holds_bytes(tile):
            tile[i] = uint8(tile[i]) & mask
        else:
            tile[i] = clamp(np.floor(tile[i] * levels), float32(0), levels - float32(1)) / levels


@inlined
def _level(plane: Array, i: int) -> Any:
    return uint8(plane[i]) if holds_bytes(plane) else uint8(int32(plane[i] * float32(TO_BYTES)))


@exact
def _equalizer(plane: Array, counts: Array, table: Array) -> None:
    # Four histograms, since neighbours are often equal and would wait for each other's count.
    counts.fill(0)
    quarter = len(plane) // 4
    for i in range(quarter):
        for k in range(4):
            counts[k, _level(plane, 4 * i + k)] += 1
    for i in range(4 * quarter, len(plane)):
        counts[0, _level(plane, i)] += 1
    brightest = 0
    for level in range(256):
        counts[0, level] += counts[1, level] + counts[2, level] + counts[3, level]
        brightest = counts[0, level] if counts[0, level] else brightest
    step = (len(plane) - brightest) // 255
    below = step // 2
    for level in range(256):
        table[level] = min(int(below / step), 255) if step else level
        below += counts[0, level]


@exact
def _turn_hue(red: Array, green: Array, blue: Array, turn: Any) -> None:
    one, six, top = float32(1), float32(6), white(red)
    back = float32(TO_BYTES / 255) if holds_bytes(red) else one
    for i in range(len(red)):
        r, g, b = float32(red[i]), float32(green[i]), float32(blue[i])
        high, low = r if r > g else g, r if r < g else g
        high, low = high if high > b else b, low if low < b else b
        span = high - low
        sector = float32(0) if high == r else float32(2) if high == g else float32(4)
        lean = g - b if high == r else b - r if high == g else r - g
        hue = sector + lean / (span if span > 0 else one) + six * turn
        red[i] = stored(_shade(hue + float32(5), high, span, top) * back, red)
        green[i] = stored(_shade(hue + float32(3), high, span, top) * back, red)
        blue[i] = stored(_shade(hue + one, high, span, top) * back, red)


@inlined
def _shade(hue: Any, high: Any, span: Any, top: Any) -> Any:
    """Return one channel, from the hue in sixths of a turn past where that channel starts to fall."""
    hue -= float32(6) * np.floor(hue * float32(1 / 6))
    fall = float32(2) - abs(hue - float32(2))
    return clamp(high - span * (fall if fall < 1 else float32(1)), float32(0), top) if fall > 0 else high


@exact
def _shift_hue(red: Array, green: Array, blue: Array, shift: Any) -> None:
    """Add to the hue of PIL's HSV bytes, rounding as `Op.HUE` describes."""
    zero, one, top = float32(0), float32(1), float32(255)
    for i in range(len(red)):
        r, g, b = float32(red[i]), float32(green[i]), float32(blue[i])
        high, low = r if r > g else g, r if r < g else g
        high, low = high if high > b else b, low if low < b else b
        span = high - low
        sector = zero if high == r else float32(2) if high == g else float32(4)
        lean = g - b if high == r else b - r if high == g else r - g
        gap = (span - abs(lean)) / (span if span > 0 else one)
        sixths = sector + one - gap if lean >= 0 else sector - one + gap
        hue = np.floor((sixths / float32(6) + (one if sixths < 0 else zero)) * top) + shift
        hue = float32(2) * (hue - float32(256) if hue > top else hue)
        chroma = high * np.floor(span / (high if high > 0 else one) * top)
        red[i] = stored(high - _drop(hue + float32(425), chroma), red)
        green[i] = stored(high - _drop(hue + float32(255), chroma), red)
        blue[i] = stored(high - _drop(hue + float32(85), chroma), red)


@inlined
def _drop(hue: Any, chroma: Any) -> Any:
    """Return how far a channel is below the highest, from the hue in 510ths past where it starts to fall."""
    hue = hue - float32(510) if hue >= float32(510) else hue
    fall = clamp(float32(170) - abs(hue - float32(170)), float32(0), float32(85))
    return np.floor(chroma * fall * float32(1 / (85 * 255)) + float32(0.5))
