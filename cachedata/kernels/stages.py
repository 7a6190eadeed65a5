"""Gives each of a field's passes the memory that it reads and writes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from .blends import Blend, Mix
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
    writing = (n for n, work in enumerate(passes) if isinstance(work, Window | Planes | Mix))
    found, last = [], max(writing, default=-1)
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
        elif isinstance(work, Mix):
            out = given or Images.packed(images.sizes, images.channels, True, images.data.dtype, allocate)
            found += _mixing(images, work, out, allocate)
        else:
            found.append(Stage(images, work, out := images))
        images = out
    return found, images


def _mixing(
    images: Images, mix: Mix, out: Images, allocate: Callable[[int, torch.dtype], torch.Tensor]
) -> list[Stage]:
    each, dtype = mix.numbers.shape[1], images.data.dtype
    repeated = images.part(np.arange(len(images)).repeat(each))
    copies = Images.packed(repeated.sizes, images.channels, True, dtype, allocate)
    firsts = copies.part(np.arange(len(images)) * each)
    together = replace(firsts, channels=images.channels * each)
    return [
        Stage(repeated, Window.copy_of(copies.sizes, dtype), copies, each),
        *(Stage(copies, op, copies, each) for op in mix.ops),
        Stage(together, Blend(mix.chosen, mix.numbers), together),
        Stage(firsts, Window.copy_of(images.sizes, dtype), out),
    ]


def alone(images: Images) -> Images:
    """Return packed images with no more of their buffer than they fill."""
    start = int(images.offsets[0])
    data = images.data[start : images.end]
    return Images(data, images.offsets - start, images.sizes, images.channels, images.planar)


def pixels_of(images: Images, index: int) -> torch.Tensor:
    """View an image as CHW."""
    one = alone(images.part(slice(index, index + 1)))
    return one.stacked(one.data)[0]


def _planes(images: Images, picks: np.ndarray) -> Images:
    offsets = images.offsets[:, None] + (images.sizes[0] * images.sizes[1])[:, None] * picks
    return Images(images.data, offsets.ravel(), images.sizes.repeat(picks.shape[-1], axis=1), 1, True)
