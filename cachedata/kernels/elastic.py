"""The in-place op that moves pixels by smoothed noise."""

from dataclasses import dataclass

import numpy as np

from .inplace_ops import InPlaceOp


@dataclass(frozen=True)
class Elastic(InPlaceOp):
    """Takes each pixel from as far away as two planes of noise say. `numbers` are two 32-bit keys.

    The first plane is horizontal. Value `i` of the two is uniform from -1 to 1: the top 24 bits of what
    `NOISE_ROUNDS` make of `i` and the keys. The border is that of a tensor's `Warp`.
    """

    #: What blurs the noise, as in `Blur`: [plane, axis, distance]. It is shorter than the image's sides.
    weights: np.ndarray
    #: For each plane, the pixels that a blurred value of 1 stands for.
    scales: tuple[float, float]
    bilinear: bool
    fill: tuple[float, ...] | None
