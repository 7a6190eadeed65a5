"""The loop that reads one scan of a JPEG file, sequential or progressive (ITU-T T.81, annexes F and G)."""

import numpy as np
from numba import int64
from numba import uint64 as u

from ..kernels.cpu.jit import Array, exact, inlined
from .jit import entry_point
from .vectors import big_endian

#: A Huffman table as a file has it: how many codes there are of each length, and then their symbols.
TABLE_BYTES = 16 + 256
#: Codes up to this length take one look-up.
_FAST_BITS = 11
_FAST = 1 << _FAST_BITS
#: More bytes than any block takes. They follow the data, so that it is enough to check before each block.
_PADDING = 320

_Tables = tuple[Array, Array]


@entry_point
def read_scan(
    file: Array,
    codes: Array,
    parts: Array,
    rows: int,
    columns: int,
    interval: int,
    first: int,
    last: int,
    refines: int,
    shift: int,
    out: Array,
) -> int:
    """Add coefficients `first` to `last` to `out`. Return the scan's length, or -1 if it is cut short.

    `codes` has a DC and an AC table for each component. For each block of an MCU, `parts` has its component,
    its place in the first MCU, and the steps to the next row and column.
    """
    data, starts = (
        np.zeros(len(file) + _PADDING, np.uint8),
        np.zeros(rows * columns // interval + 1, np.int64),
    )
    end = _unstuff(file, data, starts)
    tables = np.zeros(6 * _FAST, np.uint16), codes
    for table in range(len(codes) // TABLE_BYTES):
        _fill_table(tables, table)
    previous, at, empty = np.zeros(3, np.int64), 0, 0
    row = column = restarts = due = 0
    while row < rows:
        if not due:
            at, empty, restarts, due = 8 * starts[restarts], 0, restarts + 1, interval
            previous[0] = previous[1] = previous[2] = 0
        for part in range(len(parts)):
            if at >> 3 > end:
                return -1
            component = parts[part, 0]
            block, table = parts[part, 1] + row * parts[part, 2] + column * parts[part, 3], 2 * component
            if first == 0 and refines:
                out[block] |= _bits(data, at, 1) << shift
                at += 1
            elif first == 0:
                length, symbol, value = _symbol(data, at, tables, table)
                previous[component] += value
                out[block] = previous[component] << shift
                at += length + (symbol & 15)
            if last and refines:
                at, empty = _refine(
                    data, at, tables, table + 1, max(first, 1), last, shift, empty, out, block
                )
            elif empty:
                empty -= 1
            elif last:
                at, empty = _band(data, at, tables, table + 1, max(first, 1), last, shift, out, block)
        row, column, due = row + (column + 1 == columns), 0 if column + 1 == columns else column + 1, due - 1
    return end


@exact
def _unstuff(file: Array, data: Array, starts: Array) -> int:
    """Copy the entropy-coded bytes, note where restart intervals begin, and return where the scan ends."""
    at = count = restarts = 0
    while at + 1 < len(file):
        data[u(count)] = byte = file[u(at)]
        at, count = at + 1, count + 1
        if byte == 0xFF:
            if file[at] & 0xF8 == 0xD0:
                count, restarts = count - 1, min(restarts + 1, len(starts) - 1)
                starts[restarts] = count
            elif file[at] == 0xFF:  # A marker may be padded.
                count -= 1
                continue
            elif file[at]:
                return at - 1
            at += 1
    return at


@exact
def _fill_table(tables: _Tables, table: int) -> None:
    """Enter 256 times the length plus the symbol, for each of the short codes."""
    fast, codes = tables
    at, symbol = 0, table * TABLE_BYTES + 16
    for length in range(1, _FAST_BITS + 1):
        for _ in range(min(codes[table * TABLE_BYTES + length - 1], (table + 1) * TABLE_BYTES - symbol)):
            for _ in range(min(_FAST >> length, _FAST - at)):
                fast[u(table * _FAST + at)] = length << 8 | codes[symbol]
                at += 1
            symbol += 1


@exact
def _long_code(codes: Array, start: int, bits: int) -> int:
    first = before = 0
    for length in range(1, 17):
        count, number = int64(codes[start + length - 1]), (bits >> 16 - length) - first
        if 0 <= number < count:
            return length << 8 | codes[start + 16 + min(before + number, 255)]
        first, before = 2 * (first + count), before + count
    return 16 << 8  # Bits that are no code end the block.


@inlined
def _bits(data: Array, at: int, count: int) -> int:
    return big_endian(data, at >> 3) >> (64 - (at & 7) - count & 63) & (1 << count) - 1


@inlined
def _symbol(data: Array, at: int, tables: _Tables, table: int) -> tuple[int, int, int]:
    """Return a code's length, its symbol, and the number that follows it."""
    bits = big_endian(data, at >> 3) << (at & 7)
    entry = int64(tables[0][u(table * _FAST + (bits >> 64 - _FAST_BITS & _FAST - 1))])
    if not entry:
        entry = _long_code(tables[1], table * TABLE_BYTES, bits >> 48 & 0xFFFF)
    length, size = entry >> 8, entry & 15
    mask = (1 << size) - 1
    value = bits >> 64 - length - size & mask
    return length, entry & 255, value - (mask if value <= mask >> 1 else 0)


@inlined
def _band(
    data: Array, at: int, tables: _Tables, table: int, k: int, last: int, shift: int, out: Array, block: int
) -> tuple[int, int]:
    """Read a block's AC coefficients. Return where they end, and how many of the next blocks have none."""
    while k <= last:
        length, symbol, value = _symbol(data, at, tables, table)
        run, size = symbol >> 4, symbol & 15
        at += length + size
        if size == 0 and run < 15:
            return at + run, (1 << run) + _bits(data, at, run) - 1
        k += run
        out[u(block + min(k, 63))] = value << shift
        k += 1
    return at, 0


@exact
def _refine(
    data: Array,
    at: int,
    tables: _Tables,
    table: int,
    k: int,
    last: int,
    shift: int,
    empty: int,
    out: Array,
    block: int,
) -> tuple[int, int]:
    """Read one more bit of a block's AC coefficients. The next `empty` blocks get no new ones."""
    while k <= last:
        run, new = 64, 0
        if not empty:
            length, symbol, value = _symbol(data, at, tables, table)
            at += length + (symbol & 15)
            if symbol & 15 or symbol == 0xF0:
                run, new = symbol >> 4, value << shift
            else:
                empty = (1 << (symbol >> 4)) + _bits(data, at, symbol >> 4)
                at += symbol >> 4
        while k <= last:
            place, k = u(block + k), k + 1
            if out[place]:
                out[place] += (1 if out[place] > 0 else -1) * (_bits(data, at, 1) << shift)
                at += 1
            elif run:
                run -= 1
            else:
                out[place] = new
                break
    return at, max(empty - 1, 0)
