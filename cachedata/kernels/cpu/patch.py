"""The numba loop for `Patch`."""

import math
from typing import Any

import numpy as np
from numba import float32, int32, uint32

from ..inplace_ops import NOISE_ROUNDS
from .jit import Array, clamp, contracted, entry_point, holds_bytes, inlined, stored, white

_TILE = 2048
_FIRST, _SECOND, _THIRD = NOISE_ROUNDS
_LN2, _PI = math.log(2), math.pi
#: The bits of the float32 square root of a half.
_ROOT_HALF = 0x3F3504F3


@entry_point
def patch(
    data: Array, offsets: Array, sizes: Array, channels: int, chosen: Array, numbers: Array,
    means: Array, sigma: float, adds: bool, clips: bool, first: int, last: int,
) -> None:  # fmt: skip
    noise = np.zeros(_TILE + 2, np.float32)
    low, high = (float32(0), white(data)) if clips else (float32(-np.inf), float32(np.inf))
    for b in range(first, last):
        if not chosen[b]:
            continue
        top, left = int(numbers[b, 0]), int(numbers[b, 1])
        height, width = int(numbers[b, 2]), int(numbers[b, 3])
        stride, has_own = sizes[1, b], numbers.shape[1] > 6
        deviation = float32(sigma * numbers[b, 7] if has_own else sigma)
        runs, length = (1, height * width) if width == stride else (height, width)
        for c in range(channels):
            mean = float32(means[c] + numbers[b, 6] if has_own else means[c])
            for run in range(runs):
                at = (c * sizes[0, b] + top + run) * stride + left
                for start in range(at, at + length, _TILE):
                    tile = data[offsets[b] + start : offsets[b] + min(start + _TILE, at + length)]
                    if sigma:
                        key, other_key = int(numbers[b, 4]), int(numbers[b, 5])
                        _deviates(start // 2, len(tile) // 2 + 1, key, other_key, noise)
                    own = noise[start % 2 :]
                    for i in range(len(tile)):
                        value = mean + own[i] * deviation
                        value = np.trunc(value) if holds_bytes(data) else value
                        tile[i] = stored(clamp(float32(tile[i]) + value if adds else value, low, high), data)


@inlined
def _round(x: Any, terms: tuple[int, int]) -> Any:
    return uint32(uint32(x ^ (x >> terms[0])) * terms[1])


@contracted
def _deviates(start: int, count: int, key: int, other_key: int, out: Array) -> None:
    """Make `count` pairs by Box and Muller's method. Series replace libm, which does not vectorize."""
    one = float32(1)
    for i in range(count):
        bits = _round(uint32(_round(uint32(start + i + key), _FIRST) ^ other_key), _SECOND)
        # An odd number below 2**24, as a power of two times a number near one.
        odd = np.float32(int32((bits >> 8) | 1)).view(np.int32)
        power = int32(odd - _ROOT_HALF) >> 23
        near = np.int32(odd - (power << 23)).view(np.float32)
        z = (near - one) / (near + one)
        zz = z * z
        log = z * (float32(2) + zz * (float32(2 / 3) + zz * (float32(2 / 5) + zz * float32(2 / 7))))
        radius = np.sqrt(float32(-2) * (log + float32(int32(power - 24)) * float32(_LN2)))
        angle = float32(int32(_round(bits, _THIRD))) * float32(_PI / 2**32)
        aa = angle * angle
        tail = float32(-1 / 5040) + aa * (float32(1 / 362880) + aa * float32(-1 / 39916800))
        out[2 * i] = radius * angle * (one + aa * (float32(-1 / 6) + aa * (float32(1 / 120) + aa * tail)))
        tail = float32(-1 / 720) + aa * (float32(1 / 40320) + aa * float32(-1 / 3628800))
        cosine = one + aa * (float32(-1 / 2) + aa * (float32(1 / 24) + aa * tail))
        out[2 * i + 1] = (-radius if bits & 128 else radius) * cosine
