"""The numpy images and masks of a call by keywords, on their way through the rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .lowering import Lowering
from .specs import ArraySpec, InputSpec

#: Given a row, and that sample's keywords with blanks for pixels, it returns them with the annotations moved.
Change = Callable[[int, dict[str, Any]], dict[str, Any]]


class Note(NamedTuple):
    """What a rule leaves for the library to do to boxes and key points, sample by sample."""

    chosen: np.ndarray
    #: Of the images, at that point.
    size: np.ndarray
    change: Change


class ArrayLowering(Lowering):
    def __init__(self, spec: ArraySpec, sizes: np.ndarray) -> None:
        # One channel lies alike in both layouts, and the planar one saves a pass after an in-place op.
        planar = spec.channels == 1
        super().__init__(InputSpec("tensor" if planar else "array", spec.dtype, spec.channels), sizes, planar)
        self.dimensions = spec.dimensions
        self.is_tensor = self.channels_first = False
        self.notes: list[Note] = []

    @property
    def array_spec(self) -> ArraySpec:
        return ArraySpec(self.spec.dtype, self.spec.channels, self.dimensions)

    def note(self, change: Change) -> None:
        self.notes.append(Note(self.among(), self.size, change))

    def to_tensor(self, channels_first: bool) -> None:
        self.is_tensor, self.channels_first = True, channels_first
        if channels_first:
            self.spec, self.dimensions = self.spec._replace(type="tensor"), 3


def blank(size: np.ndarray) -> np.ndarray:
    """Return an image of this size that takes no memory."""
    return np.ndarray(size.tolist(), np.uint8, b"\0", strides=(0, 0))
