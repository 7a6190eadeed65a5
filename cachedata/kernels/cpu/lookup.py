"""The numba loop for `Lookup`."""

from .jit import Array, entry_point


@entry_point
def lookup(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, tables: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    for b in range(first, last):
        area = sizes[0, b] * sizes[1, b]
        for c in range(channels if chosen[b] else 0):
            plane, table = data[offsets[b] + c * area :][:area], tables[b, c]
            for i in range(len(plane)):
                plane[i] = table[plane[i]]
