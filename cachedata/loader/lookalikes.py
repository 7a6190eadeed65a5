"""Whether the field that is likeliest to hold a batch's images can be told from another, such as a depth map.

Names and places are only signs. So the choice is checked against the channels and a few samples' values.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from ..kernels.buffers import BufferPool
from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner

_SAMPLES_SEEN, _VALUES_SEEN = 4, 1 << 14
_LABEL_LEVELS = 32
#: The largest value of a float image, and of one that has been normalized so that some are negative.
_BRIGHTEST, _BRIGHTEST_NORMALIZED = 3, 16
#: An array with its channels last has at least so many rows and columns. A table of points has fewer.
_LEAST_SIDE = 8


@dataclass
class Field:
    #: A tensor or PendingImages, of three dimensions or more.
    leaf: Any
    #: Whether a live transform returned it, and whether it is named as an image.
    transformed: bool
    named: bool

    @property
    def has_colours(self) -> bool:
        *_, first, middle, last = self.leaf.shape
        return first in (3, 4) or (last == 3 and min(first, middle) >= _LEAST_SIDE)

    @property
    def is_normalized(self) -> bool:
        return bool((_first_samples(self.leaf) < 0).any())

    @cached_property
    def look(self) -> Literal["photo", "mask", "measurements"]:
        """What the values of its first samples suggest."""
        images = _first_samples(self.leaf)
        if not images.numel():
            return "mask"
        values = images.flatten()[:: images.numel() // _VALUES_SEEN | 1].double()
        levels = values.unique()
        low, high = float(levels[0]), float(levels[-1])
        if not (self.has_colours and low == high != 0):  # A plain colour.
            # `ToTensor` divides labels by 255, and a resize blends those at the edges.
            steps = levels * 255 if high <= 1 else levels
            are_labels = len(levels) <= _LABEL_LEVELS and bool(((steps - steps.round()).abs() < 1e-3).all())
            is_blended = high <= 1 and float(((values == 0) | (values == high)).double().mean()) > 0.75
            if low >= 0 and high <= 255 and (are_labels or (is_blended and low == 0)):
                return "mask"
        if images.dtype == torch.uint8:
            return "photo"
        if images.shape[-3] == 3 and ((images.float().norm(dim=-3) - 1).abs() < 1e-2).float().mean() > 0.5:
            return "measurements"  # Surface normals.
        fits = max(high, -low) <= (_BRIGHTEST_NORMALIZED if low < 0 else _BRIGHTEST)
        return "photo" if fits else "measurements"


def may_be_confused(image: Field, other: Field, is_view: bool, is_lossy: bool) -> bool:
    """Return whether it may be wrong to convert `image`, and to convert `other` only if it `is_view`."""
    if len(other.leaf.shape) < min(len(image.leaf.shape), 4) or getattr(other.leaf, "is_nested", False):
        return False
    if is_view:
        return not image.has_colours and (image.look == "measurements") != (other.look == "measurements")
    is_ahead = (image.transformed, image.named) > (other.transformed, other.named)
    if image.has_colours and (is_ahead or not other.has_colours):
        return False
    if other.look == "mask":
        return False
    if other.has_colours and not image.has_colours:
        return True
    if is_ahead:
        return not image.named and (image.look, other.look) == ("measurements", "photo")
    if image.look != "photo":
        return True
    if image.has_colours and other.look == "photo":  # Either may be the target, unless one is normalized.
        return is_lossy and (other.is_normalized or not image.is_normalized)
    # A photograph in grey is much like a depth map that was scaled.
    return other.look == "photo" and not (image.transformed or image.named)


def _first_samples(leaf: Any) -> torch.Tensor:
    if isinstance(leaf, PendingImages):
        count = min(_SAMPLES_SEEN, leaf.shape[0])
        few = leaf._replace(leading=None).part(slice(0, count * len(leaf.source) // leaf.shape[0]))
        out, _ = Runner(BufferPool()).launch(few.source, few.passes)
        return few.stacked(out, out.data).reshape(count, *leaf.shape[1:])
    few = (
        leaf.as_subclass(torch.Tensor).detach() if leaf.layout == torch.strided else leaf.detach().to_dense()
    )
    return few[:_SAMPLES_SEEN]
