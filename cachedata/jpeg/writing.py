"""The loop that entropy-codes a plane of coefficients, with Huffman codes made for it."""

import numpy as np
from numba import int64
from numba import uint64 as u
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ..kernels.cpu.jit import Array, exact, inlined
from .jit import entry_point
from .layout import AC_SYMBOLS, CODE_BITS, END_OF_BLOCK, SEGMENT, SIXTEEN_ZEROS, SYMBOLS
from .vectors import nonzero, store_word

#: The most bytes that a block takes.
BLOCK_BYTES = 64 * (CODE_BITS + 15) // 8


@entry_point
def write_plane(
    blocks: Array, stride: int, rows: int, columns: int, lengths: Array, segments: Array, out: Array
) -> int:
    """Fill in the code `lengths`, the `segments`' bits and `out`, and return the bytes in that.

    The first pass counts the symbols, and the second writes them. Sizes are cut to 15, which spoils only a
    file whose pixels overflow anyway.
    """
    counts, codes = np.zeros(SYMBOLS, np.int64), np.zeros(SYMBOLS, np.int64)
    tokens = np.empty(64 * rows * columns, np.int32)
    count = segment = 0
    ends = np.empty(len(segments), np.int64)
    for row in range(rows):
        for start in range(0, columns, SEGMENT):
            previous = 0
            for block in range(
                row * stride + 64 * start, row * stride + 64 * min(start + SEGMENT, columns), 64
            ):
                count = _tokens(blocks, block, previous, tokens, count)
                previous = int64(blocks[block])
            ends[segment] = count
            segment += 1
    for number in range(count):
        counts[u(tokens[u(number)] >> 16)] += 1
    for first, end in ((0, AC_SYMBOLS), (AC_SYMBOLS, SYMBOLS)):
        _choose_lengths(counts, first, end, lengths)
        assign_codes(lengths, first, end, codes)
    at = pending = start = 0
    for segment in range(len(segments)):
        before = at
        for number in range(start, ends[segment]):
            token = int64(tokens[u(number)])
            symbol, used = u(token >> 16), at & 7
            length = int64(lengths[symbol])
            pending |= (codes[symbol] | (token & 0xFFFF) << length) << used
            store_word(out, at >> 3, pending)
            length += token >> 16 & 15
            at, pending = at + length, pending >> (used + length & 56)
        segments[segment], start = at - before, ends[segment]
    return at + 7 >> 3


@inlined
def _token(symbol: int, value: int) -> int:
    """Return the symbol with the value's size added, above the bits that follow its code."""
    magnitude = min(abs(value), 0x7FFF)
    size = 63 - leading_zeros(2 * magnitude + 1)
    return symbol + size << 16 | (2 * magnitude + (value < 0)) & (1 << size) - 1


@exact
def _tokens(blocks: Array, block: int, previous: int, tokens: Array, count: int) -> int:
    tokens[u(count)] = _token(AC_SYMBOLS, blocks[u(block)] - previous)
    count, done, left = count + 1, 0, nonzero(blocks, block) & -2
    while left:
        k = trailing_zeros(left)
        while k - done > 16:
            tokens[u(count)] = SIXTEEN_ZEROS << 16
            count, done = count + 1, done + 16
        tokens[u(count)] = _token(k - done - 1 << 4, int64(blocks[u(block + k)]))
        count, done, left = count + 1, k, left & left - 1
    if done < 63:
        tokens[u(count)] = END_OF_BLOCK << 16
        count += 1
    return count


@exact
def _choose_lengths(counts: Array, first: int, end: int, lengths: Array) -> None:
    """Start from the longest codes, and keep shortening the one that saves most for the room it takes."""
    room = 1 << CODE_BITS
    for symbol in range(first, end):
        lengths[symbol] = CODE_BITS if counts[symbol] else 0
        room -= counts[symbol] > 0
    while True:
        best, most = 0, 0
        for symbol in range(first, end):
            length = int64(lengths[u(symbol)])
            if length > 1 and 1 << CODE_BITS - length <= room and counts[u(symbol)] << length > most:
                best, most = symbol, counts[u(symbol)] << length
        if not most:
            return
        room -= 1 << CODE_BITS - lengths[best]
        lengths[best] -= 1


@exact
def assign_codes(lengths: Array, first: int, end: int, codes: Array) -> None:
    """Give each symbol its canonical code, with the first bit lowest."""
    code = 0
    for length in range(1, CODE_BITS + 1):
        for symbol in range(first, end):
            if lengths[u(symbol)] == length:
                codes[u(symbol)], bit = code, 1 << length - 1
                while code & bit:  # Add one, from the top down.
                    code, bit = code ^ bit, bit >> 1
                code |= bit
