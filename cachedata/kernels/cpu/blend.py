"""The numba loop for `Blend`."""

import numpy as np
from numba import float32

from .jit import Array, entry_point, stored

_TILE = 4096


@entry_point
def blend(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, weights: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    groups, totals = weights.shape[1], np.empty(_TILE, np.float32)
    for b in range(first, last):
        count = sizes[0, b] * sizes[1, b] * channels // groups if chosen[b] else 0
        for start in range(0, count, _TILE):
            at, length = offsets[b] + start, min(_TILE, count - start)
            totals[:] = 0
            for group in range(groups):
                tile, weight = data[at + group * count :][:length], float32(weights[b, group])
                for i in range(len(tile)):
                    totals[i] += weight * float32(tile[i])
            tile = data[at : at + length]
            for i in range(len(tile)):
                tile[i] = stored(totals[i], data)
