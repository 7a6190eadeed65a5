"""Gives each of a field's passes the memory that it reads and writes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .inplace_ops import InPlaceOp
from .primitives import Images, Pass, Planes, Window


class Stage(NamedTuple):
    """A pass with the images that it reads and writes. An in-place op's `out` is its `source`."""

    source: Images
    work: Window | InPlaceOp
    out: Images
    #: How many of these images make one sample.
    each: int = 1


def stages(
    images: Images, passes: Sequence[Pass], allocate: Callable[[int, torch.dtype], torch.Tensor]
) -> tuple[list[Stage], Images]:
    """Return the stages, and the images that they end in. `allocate` is given a number of elements."""
    found = []
    for work in passes:
        if isinstance(work, Window):
            out = Images.packed(work.size, images.channels, work.planar, work.dtype, allocate)
            found.append(Stage(images, work, out))
        elif isinstance(work, Planes):
            channels, dtype = work.picks.shape[1], images.data.dtype
            out = Images.packed(images.sizes, channels, True, dtype, allocate)
            planes = _planes(out, np.arange(channels))
            copy = Window.copy_of(planes.sizes, dtype)
            found.append(Stage(_planes(images, work.picks), copy, planes, channels))
        else:
            found.append(Stage(images, work, out := images))
        images = out
    return found, images


def _planes(images: Images, picks: np.ndarray) -> Images:
    offsets = images.offsets[:, None] + (images.sizes[0] * images.sizes[1])[:, None] * picks
    return Images(images.data, offsets.ravel(), images.sizes.repeat(picks.shape[-1], axis=1), 1, True)
