"""The numba loop that turns three planes of bytes into pixels, as PIL and numpy want them."""

from numba import uint64 as u

from .jit import Array, entry_point, exact


@entry_point
def interleave(
    source: Array, offsets: Array, areas: Array, out: Array, out_offsets: Array, first: int, last: int
) -> None:
    for b in range(first, last):
        at, area = offsets[b], areas[b]
        _merge(source[at:], source[at + area :], source[at + 2 * area :], out[out_offsets[b] :], area)


@exact
def _merge(red: Array, green: Array, blue: Array, out: Array, area: int) -> None:
    for i in range(u(area)):
        out[u(3) * i], out[u(3) * i + u(1)], out[u(3) * i + u(2)] = red[i], green[i], blue[i]
