"""The loop that decodes boxes of payloads. It stays inside a payload, whatever that holds."""

import numpy as np
from numba import int64
from numba import uint64 as u

from ..kernels.cpu.jit import Array, exact, inlined
from .jit import entry_point
from .layout import (
    AC_SYMBOLS,
    BGR,
    CODE_BITS,
    END_OF_BLOCK,
    GREY,
    HEADER_BYTES,
    QUANTIZATION_BYTES,
    RGB,
    SEGMENT,
    SYMBOLS,
    TABLE_BYTES,
    ZIGZAG,
)
from .vectors import PIXELS, inverse_dct, little_endian, to_rgb, upsample
from .writing import assign_codes

#: The bytes after each box that the loop may write to.
SPARE = 3 * PIXELS
_CODES = 1 << CODE_BITS
#: A run that ends the block leads to the place of the DC coefficient, which is written last.
_PLACES = np.concatenate([ZIGZAG, np.zeros(128, np.uint8)])
#: Around a plane's box: for whole blocks, the filter's neighbours, and vectors that reach past its end.
_MARGIN = 64


@entry_point
def read_boxes(
    data: Array, places: Array, channels: int, planar: bool, out: Array, first: int, last: int
) -> int:
    """Decode some boxes, and return the number of the first payload that is damaged, or -1.

    The rows of `places` are a payload's start and length, which is 0 to leave it out; its height and width;
    the box's top, left, height and width; and its start in `out`.
    """
    tall = wide = 0
    for number in range(first, last):
        tall, wide = max(tall, places[6, number]), max(wide, places[7, number])
    stride = wide + _MARGIN
    # Each plane's box comes after a row for its upsampled samples.
    plane_bytes = (tall + 20) * stride
    planes, blocks = np.zeros(3 * plane_bytes, np.uint8), np.zeros(8 * stride, np.uint16)
    tables, codes = np.zeros(2 * _CODES, np.int64), np.zeros(SYMBOLS, np.int64)
    scratch = blocks, tables, codes, np.zeros(SYMBOLS, np.uint8), np.zeros(64, np.uint16)
    corners, line = np.zeros(3, np.int64), np.zeros(3 * stride, np.uint8)
    for number in range(first, last):
        at, length, height, width = places[0, number], places[1, number], places[2, number], places[3, number]
        top, left, rows, columns = places[4, number], places[5, number], places[6, number], places[7, number]
        if not length or rows <= 0 or columns <= 0:
            continue
        end, bottom, right = at + length, top + rows, left + columns
        if (
            at < 0
            or length < HEADER_BYTES
            or end > len(data)
            or min(top, left, height - bottom, width - right) < 0
        ):
            return number
        header = little_endian(data, at)
        colours, across, down = header >> 32 & 255, header >> 40 & 255, header >> 48 & 255
        fits = header & 0xFFFF == height and header >> 16 & 0xFFFF == width and colours <= BGR
        if not fits or channels != (1 if colours == GREY else 3) or not (0 < across <= 4 and 0 < down <= 4):
            return number
        at += HEADER_BYTES
        for plane in range(3 if colours >= RGB else 1):
            x, y = (across, down) if plane else (1, 1)
            high, broad = (height + y - 1) // y, (width + x - 1) // x
            upper, lower = max(top // y - (y == 2), 0), min((bottom - 1) // y + 1 + (y == 2), high)
            start, stop = max(left // x - (x == 2), 0), min((right - 1) // x + 1 + (x == 2), broad)
            corners[plane] = plane * plane_bytes + (1 - (upper & -8)) * stride + 8 - (start & -8)
            box = upper >> 3, lower + 7 >> 3, start >> 3, stop + 7 >> 3
            at = _plane(
                data, at, end, high + 7 >> 3, broad + 7 >> 3, box, scratch, planes, corners[plane], stride
            )
            if at < 0:
                return number
            for row in range(corners[plane] + upper * stride, corners[plane] + lower * stride, stride):
                planes[row + start - 1], planes[row + stop] = planes[row + start], planes[row + stop - 1]
        if at != end:
            return number
        if colours < RGB:  # Without chroma, the conversion gives three equal channels.
            for place in range(stride):
                planes[u(plane_bytes + place)] = 128
        shape = height, width, across, down
        for row in range(top, bottom):
            luma, blue, red = corners[0] + row * stride + left, plane_bytes, plane_bytes
            if colours >= RGB:
                blue = _chroma(planes, corners[1], stride, shape, row, left, right, plane_bytes)
                red = _chroma(planes, corners[2], stride, shape, row, left, right, 2 * plane_bytes)
            target = places[8, number] + (row - top) * columns * (1 if planar else channels)
            if colours == GREY:
                _copy(planes, luma, 1, out, target, columns)
                continue
            to, at = (line, 0) if planar else (out, target)
            for x in range(0, columns, PIXELS):
                to_rgb(planes, luma + x, blue + x, red + x, to, at + 3 * x, colours == BGR)
            for channel in range(3 * planar):
                _copy(line, channel, 3, out, target + channel * rows * columns, columns)
    return -1


@inlined
def _copy(source: Array, start: int, step: int, out: Array, at: int, count: int) -> None:
    for number in range(count):
        out[u(at + number)] = source[u(start + step * number)]


@exact
def _chroma(
    planes: Array,
    corner: int,
    stride: int,
    shape: tuple[int, int, int, int],
    row: int,
    left: int,
    right: int,
    line: int,
) -> int:
    """Return where a row's chroma starts: in its plane, or at `line`, upsampled as libjpeg would."""
    height, width, across, down = shape
    near = far = corner + row // down * stride
    if across == 1 and down != 2:
        return near + left
    if down == 2:
        far = corner + min(max((row >> 1) + (1 if row & 1 else -1), 0), height - 1 >> 1) * stride
    if across == 2 and down <= 2 and width > 4:
        even, odd = (8, 7) if down == 2 else (4, 8)
        for column in range(left >> 1, right + 1 >> 1, PIXELS):
            upsample(planes, near + column, far + column, line + 2 * column - (left & -2), even, odd)
        return line + (left & 1)
    if across == 1:
        for column in range(left, right):
            total = 3 * planes[u(near + column)] + planes[u(far + column)]
            planes[u(line + column - left)] = total + 1 + (row & 1) >> 2
    else:
        for column in range(left, right):
            planes[u(line + column - left)] = planes[u(near + column // across)]
    return line


@inlined
def _short(data: Array, at: int) -> int:
    return int64(data[u(at)]) | int64(data[u(at + 1)]) << 8


@exact
def _plane(
    data: Array,
    at: int,
    end: int,
    rows: int,
    columns: int,
    box: tuple[int, int, int, int],
    scratch: tuple[Array, Array, Array, Array, Array],
    planes: Array,
    corner: int,
    stride: int,
) -> int:
    """Decode a box of blocks from the plane at `at`. Return where the plane ends, or -1 if it is damaged."""
    blocks, tables, codes, lengths, steps = scratch
    top, bottom, left, right = box
    if at + 8 > end:
        return -1
    stream, per_row = at + 4, (columns + SEGMENT - 1) // SEGMENT
    trailer = stream + (little_endian(data, at) & 0xFFFFFFFF)
    segments = trailer + TABLE_BYTES
    if segments + 2 * rows * per_row > end:
        return -1
    for k in range(64):
        steps[_PLACES[k]] = _short(data, trailer + 2 * k)
    for symbol in range(SYMBOLS):
        lengths[symbol] = data[u(trailer + QUANTIZATION_BYTES + (symbol >> 1))] >> 4 * (symbol & 1) & 15
    for table, first, last in ((0, 0, AC_SYMBOLS), (_CODES, AC_SYMBOLS, SYMBOLS)):
        _fill_table(lengths, first, last, codes, tables, table)
    position, passed = 8 * stream, 0
    for row in range(top, bottom):
        for segment in range(left // SEGMENT, (right + SEGMENT - 1) // SEGMENT):
            while passed < row * per_row + segment:
                position, passed = position + _short(data, segments + 2 * passed), passed + 1
            bit, dc, stop = position, 0, min(SEGMENT * (segment + 1), columns)
            for column in range(SEGMENT * segment, min(stop, right)):
                if bit >> 3 >= trailer:  # No block is as long as the trailer.
                    return -1
                # The blocks before the box go to a place that is never read.
                bit, dc = _block(data, bit, dc, tables, blocks, 64 * max(column - left + 1, 0))
            excess = bit - position - _short(data, segments + 2 * passed)
            if excess > 0 or (excess and stop <= right):
                return -1
        for column in range(left, right):
            inverse_dct(
                blocks, 64 * (column - left + 1), steps, planes, corner + 8 * (row * stride + column), stride
            )
    return segments + 2 * rows * per_row


@exact
def _fill_table(lengths: Array, first: int, end: int, codes: Array, tables: Array, table: int) -> None:
    """Fill in, by the next bits: the bits to skip, the code's length, the run, and 2 to the size."""
    assign_codes(lengths, first, end, codes)
    for code in range(_CODES):
        tables[u(table + code)] = 64 << 16
    for symbol in range(first, end):
        length, size = int64(lengths[symbol]), symbol & 15
        if 0 < length <= CODE_BITS:
            run = 64 if symbol == END_OF_BLOCK else symbol >> 4 & 15
            for code in range(codes[symbol], _CODES, 1 << length):
                tables[u(table + code)] = length + size | length << 8 | run << 16 | 1 << size + 32


@inlined
def _block(data: Array, bit: int, dc: int, tables: Array, blocks: Array, block: int) -> tuple[int, int]:
    bits = little_endian(data, bit >> 3) >> (bit & 7)
    entry = tables[u(_CODES + (bits & _CODES - 1))]
    folded = bits >> (entry >> 8 & 63) & (entry >> 32) - 1 | entry >> 32
    dc += -(folded >> 1) if folded & 1 else folded >> 1
    k = 0
    while k < 63:
        # The next code comes from the bits at hand, so that the look-up need not wait for the load.
        bit += entry & 255
        entry = tables[u(bits >> (entry & 63) & _CODES - 1)]
        bits = little_endian(data, bit >> 3) >> (bit & 7)
        k += (entry >> 16 & 127) + 1
        blocks[u(block + _PLACES[u(k)])] = bits >> (entry >> 8 & 63) & (entry >> 32) - 1 | entry >> 32
    blocks[u(block)] = 2 * abs(dc) + (dc < 0)
    return bit + (entry & 255), dc
