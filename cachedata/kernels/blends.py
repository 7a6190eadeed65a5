"""The in-place ops that sum copies of an image, as AugMix does."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .inplace_ops import InPlaceOp


@dataclass(frozen=True)
class Blend(InPlaceOp):
    """A weighted sum of equal groups of channels, which replaces the first. `numbers` are the weights.

    Each product and each sum is rounded to float32, from the first group on. Bytes are then truncated.
    """


@dataclass(frozen=True)
class Mix(Blend):
    """A blend of copies of the image, one for each weight. No kernel sees it: `stages` spells it out."""

    #: What is done to the copies first. These have a row for each copy, and a sample's are adjacent.
    ops: tuple[InPlaceOp, ...]

    def part(self, samples: slice | np.ndarray) -> Self:
        rows = np.arange(self.numbers.size).reshape(self.numbers.shape)[samples].ravel()
        return replace(super().part(samples), ops=tuple(op.part(rows) for op in self.ops))

    def among(self, chosen: np.ndarray) -> Self:
        rows = chosen.repeat(self.numbers.shape[1])
        return replace(super().among(chosen), ops=tuple(op.among(rows) for op in self.ops))
