"""Boxes and key points, which follow their image through the same rules with the same draws.

They are few, so torchvision's own functions move them, sample by sample. That keeps every format, dtype and
clamping mode exact.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from ..kernels.primitives import Border, Filter, Scaling
from .lowering import BadSample, Lowering
from .specs import InputSpec


class Points(Lowering):
    def __init__(self, spec: InputSpec, values: list[Any]) -> None:
        self.values = values
        super().__init__(spec, self._canvases(), planar=True)

    def call(self, function: Callable[..., Any], **arguments: Any) -> None:
        """Replace each chosen sample with what `map` makes of it."""
        for row, value in zip(np.flatnonzero(self.among()), self.map(function, **arguments), strict=True):
            self.values[row] = value
        self._open(self._canvases())

    def map(self, function: Callable[..., Any], **arguments: Any) -> list[Any]:
        """Call a function on each chosen sample. An array argument has the samples along its last axis."""
        count = len(self.values)
        each = {
            name: np.broadcast_to(value, (*value.shape[:-1], count)).T.tolist()
            for name, value in arguments.items()
            if isinstance(value, np.ndarray)
        }
        results = []
        for row in np.flatnonzero(self.among()).tolist():
            own = {name: values[row] for name, values in each.items()}
            try:
                results.append(function(self.values[row], **{**arguments, **own}))
            except Exception as error:
                raise BadSample(row, str(error)) from error
        return results

    def crop(self, corner: np.ndarray, size: np.ndarray) -> None:
        self.call(F.crop, top=corner[0], left=corner[1], height=size[0], width=size[1])

    def flip(self, axis: int, chosen: np.ndarray) -> None:
        with self.only(chosen):
            self.call(F.horizontal_flip if axis else F.vertical_flip)

    def pad(self, before: np.ndarray, after: np.ndarray, border: Border, fill: tuple[float, ...]) -> None:
        self.call(F.pad, padding=np.concatenate(np.broadcast_arrays(before[::-1], after[::-1])))

    def resample(self, size: np.ndarray, filter: Filter) -> None:
        self.call(F.resize, size=size)

    def convert(self, dtype: torch.dtype, scaling: Scaling) -> None:
        self.spec = self.spec._replace(dtype=dtype)
        self.call(F.to_dtype, dtype=dtype)

    def _canvases(self) -> np.ndarray:
        return np.array([value.canvas_size for value in self.values], np.int64).T
