"""A counter-based generator: every number is a hash of the sample's key, the step and a counter.

So a draw depends on nothing that ran before it, and no generator's state is shared between threads.
"""

import hashlib
from typing import NamedTuple

import numpy as np

_POSITION, _INDEX, _COUNTER = map(np.uint64, (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0x8CB92BA72F3D8DD7))
# The output function of SplitMix64 (Steele, Lea and Flood, 2014).
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
_ATTEMPTS = 10


def combine(*parts: int | str) -> int:
    """Hash several parts into one 63-bit key."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def sample_keys(key: int, position: int | np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a key for each sample of a batch. `position` in the epoch is the first one's, or each one's."""
    positions = position if isinstance(position, np.ndarray) else np.arange(position, position + len(indices))
    return positions.astype(np.uint64) * _POSITION + indices.astype(np.uint64) * _INDEX + np.uint64(key)


def shifted_key(key: int, offset: int) -> int:
    """Return the key under which each index draws as `index + offset` does under `key`."""
    return (key + offset * int(_INDEX)) % 2**64


class BatchRNG(NamedTuple):
    """One step's random numbers for a batch. Asking twice gives the same numbers; `of` gives others."""

    keys: np.ndarray
    stream: int

    def uniform(self, count: int) -> np.ndarray:
        """Return float64 [count, batch], in [0, 1)."""
        return (self._bits(count) >> np.uint64(11)).view(np.int64) * 2.0**-53

    def of(self, *name: int | str) -> "BatchRNG":
        return BatchRNG(self.keys, combine(self.stream, *name))

    def split(self, count: int) -> "BatchRNG":
        """Return a generator with `count` adjacent rows for each sample."""
        return BatchRNG(self.of("split")._bits(count).T.ravel(), self.stream)

    def chance(self, p: float | np.ndarray) -> np.ndarray:
        return self.uniform(1)[0] < p

    def between(self, low: float | np.ndarray, high: float | np.ndarray) -> np.ndarray:
        """Return uniform numbers, rounded to float32 as torch's are."""
        return (low + (high - low) * self.uniform(1)[0]).astype(np.float32).astype(np.float64)

    def normal(self) -> np.ndarray:
        """Return standard normal numbers, by Box and Muller's method."""
        radial, turn = self.uniform(2)
        return np.sqrt(-2 * np.log1p(-radial)) * np.cos(2 * np.pi * turn)

    def dirichlet(self, alpha: float, count: int) -> np.ndarray:
        """Return [count, batch], in which each column sums to 1.

        The gamma deviates are Marsaglia and Tsang's, for `alpha + 1`. Each attempt fails one time in twenty
        at the most. They are scaled down as logarithms, since a small alpha would take them to zero.
        """
        radial, turn, test = self.uniform(3 * _ATTEMPTS * count).reshape(3, _ATTEMPTS, count, -1)
        normal, d = np.sqrt(-2 * np.log1p(-radial)) * np.cos(2 * np.pi * turn), alpha + 2 / 3
        logs = 3 * np.log((1 + normal / np.sqrt(9 * d)).clip(1e-100))
        accepted = np.log1p(-test) < normal**2 / 2 + d * (1 - np.exp(logs) + logs)
        logs = np.take_along_axis(logs, accepted.argmax(axis=0)[None], axis=0)[0]
        logs += np.log1p(-self.of("scale").uniform(count)) / alpha
        shares = np.exp(logs - logs.max(axis=0))
        return shares / shares.sum(axis=0)

    def below(self, count: int | np.ndarray) -> np.ndarray:
        return (self.uniform(1)[0] * count).astype(np.int64)

    def order(self, count: int) -> np.ndarray:
        """Return [count, batch], in which each column is a permutation."""
        return self.uniform(count).argsort(axis=0, kind="stable")

    def noise_keys(self) -> np.ndarray:
        """Return [2, batch] keys of 32 bits."""
        return self._bits(2) >> np.uint64(32)

    def seeds(self) -> list[int]:
        """Return a seed for the global generators for each sample."""
        return (self._bits(1)[0] >> np.uint64(1)).tolist()

    def _bits(self, count: int) -> np.ndarray:
        bits = self.keys + (np.arange(count, dtype=np.uint64) * _COUNTER + np.uint64(self.stream))[:, None]
        shifted = np.empty_like(bits)
        for shift, factor in _ROUNDS:
            bits ^= np.right_shift(bits, shift, out=shifted)
            bits *= factor
        bits ^= np.right_shift(bits, np.uint64(31), out=shifted)
        return bits
