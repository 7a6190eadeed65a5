"""The last part of the numba loops for windows, which writes the batch. They read straight from the store.

Like all the loops, they release the GIL, are serial, and run from plain threads: numba's own thread pools do
not survive a fork.

Conventions:
- An image is `planes` planes of `len(interleaved)` channels: one plane for HWC, one channel in each for CHW.
  `interleaved` is a tuple only so that its length is a constant at compile time.
- Inner loops index with unsigned numbers. Signed ones bring a wraparound check that stops vectorization.
- At most one of `formula` and `table` is not None; numba compiles just that branch.
"""

from typing import Any

import numpy as np
from numba import float32
from numba import uint64 as u

from . import simd
from .jit import Array, exact, holds_bytes, inlined
from .simd import WIDTH, Block

Channels = tuple[int, ...]


@inlined
def finish(
    values: Array, block: Block, step: int, interleaved: Channels, plane: int, across: int,
    formula: Any, table: Any, out: Array, streams: bool,
) -> None:  # fmt: skip
    """Finish a block, reading rows in direction `step`. The output's pixels are `across` elements apart."""
    n = len(interleaved)
    if table is not None or block.count < WIDTH or across > n:
        _finish_each(values, block, step, interleaved, plane, across, formula, table, out)
    elif n > 1 and across == n:
        if step == 1:
            simd.interleave_forwards(out, values, formula, interleaved, block, plane)
        else:
            simd.interleave_backwards(out, values, formula, interleaved, block, plane)
    elif streams and (np.int64(out.ctypes.data) // 4 + block.to | block.apart | block.count) % WIDTH == 0:
        if step == 1:
            simd.stream_forwards(out, values, formula, interleaved, block, plane)
        else:
            simd.stream_backwards(out, values, formula, interleaved, block, plane)
    elif step == 1:
        simd.finish_forwards(out, values, formula, interleaved, block, plane)
    else:
        simd.finish_backwards(out, values, formula, interleaved, block, plane)


@exact
def _finish_each(
    values: Array, block: Block, step: int, interleaved: Channels, plane: int, across: int,
    formula: Any, table: Any, out: Array,
) -> None:  # fmt: skip
    n = len(interleaved)
    for y in range(block.rows):
        start, to = block.start + y * block.stride, block.to + y * block.pitch
        for x in range(block.count):
            for c in range(n):
                value, index = values[u(start + step * x * n + c)], u(to + c * block.apart + x * across)
                if table is not None:
                    out[index] = table[u(plane + c), u(value)]
                elif formula is not None:
                    single, terms = float32(value), formula[u(plane + c)]
                    if holds_bytes(values):
                        single = single * terms[0] + single * terms[1]
                    out[index] = (single - terms[2]) / terms[3]
                else:
                    out[index] = value
