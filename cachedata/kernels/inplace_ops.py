"""The primitives that change images where they lie: colours, tables, warps, stencils and patches.

Each follows a window, which has given the images planar memory of their own. So it keeps their size and
dtype, and a sample that it was not chosen for costs nothing. Values are in the dtype's own scale.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np


class Backend(IntEnum):
    """The library whose arithmetic to follow. They round differently, and later steps would magnify that."""

    PIL = 0
    V1 = 1
    V2 = 2
    #: For BRIGHTNESS, SATURATION, GREY and CONTRAST of bytes, as albumentations does them.
    OPENCV = 3


@dataclass(frozen=True)
class InPlaceOp:
    #: bool [batch]
    chosen: np.ndarray
    #: float64 [batch, ...]: each subclass says what they mean.
    numbers: np.ndarray

    def part(self, samples: slice | np.ndarray) -> Self:
        return replace(self, chosen=self.chosen[samples], numbers=self.numbers[samples])

    def among(self, chosen: np.ndarray) -> Self:
        return replace(self, chosen=self.chosen & chosen)


class Op(IntEnum):
    NONE = 0
    BRIGHTNESS = 1
    SATURATION = 2
    #: The amount is in turns. With Backend.PIL, hue and saturation are truncated to bytes, the hue's byte
    #: gains `int(255 * amount)` and wraps at 256, and the colours are rounded. One step of that byte is up to
    #: six levels, so the kernels keep an order of float32 operations that gives PIL's byte for every colour.
    HUE = 3
    GREY = 4
    POSTERIZE = 5
    #: Inverts what is at or above the amount.
    SOLARIZE = 6
    #: Adds the amount, a whole number up to 128, to bytes below 128.
    SOLARIZE_ADD = 7
    # From here on, they measure the whole image first.
    CONTRAST = 8
    AUTOCONTRAST = 9
    EQUALIZE = 10


@dataclass(frozen=True)
class Colour(InPlaceOp):
    """A program of pointwise operations for each sample. `numbers` is [batch, slot, (Op, amount)].

    SATURATION, HUE and GREY need three colours.
    """

    backend: Backend
    #: How many channels are colours. The rest is PIL's alpha, which only HUE touches: it makes it opaque.
    colours: int

    def then(self, other: "Colour") -> "Colour":
        programs = [op.numbers * op.chosen[:, None, None] for op in (self, other)]
        return replace(self, chosen=self.chosen | other.chosen, numbers=np.concatenate(programs, axis=1))


#: The shares of red, green and blue in grey, by Backend.
GREY_WEIGHTS = np.array(
    [
        np.divide((19595, 38470, 7471), 2**16),
        *[(0.2989, 0.587, 0.114)] * 2,
        np.divide((9798, 19235, 3735), 2**15),
    ],
    np.float32,
)
#: Torchvision takes a float to a byte by multiplying with this, and truncating.
TO_BYTES = 255.999


class Interpolation(IntEnum):
    NEAREST = 0
    BILINEAR = 1
    #: With Backend.PIL only.
    BICUBIC = 2


class Grid(IntEnum):
    NONE = 0
    #: From pixels counted from the result's centre, to positions from -1 to 1.
    AFFINE = 1
    #: From pixels counted from its corner, to positions from 0 to 2.
    PERSPECTIVE = 2


@dataclass(frozen=True)
class Warp(InPlaceOp):
    """An affine or perspective warp.

    `numbers` is a 3x3 matrix row by row, then the source's height and width, and the result's. Both lie in
    the image's top left corner. The matrix takes a result pixel's (x, y, 1) to a position in the source,
    whose first pixel spans 0 to 1.

    With a `grid`, it is instead that of torchvision's float32 sampling grid. Its rounding decides ties
    between nearest neighbours, and a shear has whole rows of those.
    """

    interpolation: Interpolation
    grid: Grid
    #: PIL truncates and has a hard border. The others round, and fade to black and then into the fill.
    backend: Backend
    #: One value for each channel. None is black, with no second fading.
    fill: tuple[float, ...] | None
    #: Whether the grid's two products are added with one rounding.
    fused: bool


@dataclass(frozen=True)
class Blur(InPlaceOp):
    """A separable blur with a mirrored border. `numbers` is [batch, axis, distance]: half of each kernel."""

    #: Vertical and horizontal. Both are shorter than the image.
    radii: tuple[int, int]


@dataclass(frozen=True)
class BoxBlur(InPlaceOp):
    """PIL's blur of bytes: passes along the rows and then as many down the columns, each one rounded.

    `numbers` is the box's vertical radius, its horizontal one and the number of passes. A radius's fraction
    is the share that the two pixels beside the box get. The border repeats the edge.
    """

    def boxes(self) -> np.ndarray:
        """Return int64 [batch, axis, (whole radius, weight inside, weight beside, passes)], of 2**24."""
        numbers = np.where(self.chosen[:, None], self.numbers, 0)
        radii = numbers[:, :2].astype(np.float32)
        whole, weights = radii.astype(np.int64), (np.float32(2**24) / (radii * 2 + 1)).astype(np.int64)
        passes = numbers[:, [2, 2]].astype(np.int64)
        return np.stack((whole, weights, (2**24 - (2 * whole + 1) * weights) // 2, passes), axis=2)


@dataclass(frozen=True)
class Lookup(InPlaceOp):
    """A table for each sample of bytes. `numbers` is [batch, channel, level], and may be uint8 too."""


@dataclass(frozen=True)
class Sharpen(InPlaceOp):
    """A blend with the image's 3x3 smoothing. `numbers` are the factors. Sides are at least 3."""

    backend: Backend
    colours: int


@dataclass(frozen=True)
class Patch(InPlaceOp):
    """A box of `mean + sigma * noise`. `numbers` is its top, left, height and width, and two 32-bit keys.

    An image's `i`th pair of elements gets the normal deviates that `NOISE_ROUNDS` make of `i` and the keys.
    Two more numbers, if there are any, are the sample's own term for the means and factor for sigma.
    """

    #: One for each channel.
    means: tuple[float, ...]
    sigma: float = 0
    #: Whether it is added to the pixels, or replaces them. For bytes it is truncated first.
    adds: bool = False
    #: Bytes wrap around otherwise.
    clips: bool = False


#: A round of the hash is `x = (x ^ x >> shift) * factor`, in 32 bits. Factors fit an int64 product.
NOISE_ROUNDS = (16, 0x21F0AAAD), (15, 0x735A2D97), (15, 0x7FEB352D)
