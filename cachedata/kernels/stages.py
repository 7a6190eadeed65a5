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
    images: Images,
    passes: Sequence[Pass],
    allocate: Callable[[int, torch.dtype], torch.Tensor],
    into: Images | None = None,
) -> tuple[list[Stage], Images]:
    """Return the stages, and the images that they end in, which may be given. `allocate` takes a count."""
    found, last = [], max((n for n, work in enumerate(passes) if not isinstance(work, InPlaceOp)), default=-1)
    for number, work in enumerate(passes):
        given = into if number == last else None
        if isinstance(work, Window):
            out = given or Images.packed(work.size, images.channels, work.planar, work.dtype, allocate)
            found.append(Stage(images, work, out))
        elif isinstance(work, Planes):
            channels, dtype = work.picks.shape[1], images.data.dtype
            out = given or Images.packed(images.sizes, channels, True, dtype, allocate)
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
