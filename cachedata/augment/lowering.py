"""Folds a run of steps into as few windows, or passes over the pixels, as give the same result."""

from dataclasses import dataclass

import numpy as np
import torch

from ..kernels.primitives import Border, Convert, Fill, Filter, Finish, Normalize, Scaling, Window
from .kinds import Kind


class BadSample(ValueError):
    """A step cannot be applied to the sample in `row`. Torchvision would have raised too."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


@dataclass
class _Draft:
    """A window that steps are still being folded into."""

    start: np.ndarray
    extent: np.ndarray
    scaled: np.ndarray
    origin: np.ndarray
    step: np.ndarray
    size: np.ndarray
    dtype: torch.dtype
    filter: Filter = Filter.NONE
    border: Border = Border.NONE
    fill: Fill | None = None
    finish: Finish = ()

    def closed(self, planar: bool) -> Window:
        geometry = np.array((self.start, self.extent, self.scaled, self.origin, self.step, self.size))
        return Window(geometry, self.dtype, self.filter, self.border, self.fill, self.finish, planar)


class Lowering:
    """A batch on its way through the rules. Arguments are [2, batch] arrays, or broadcast to that."""

    def __init__(self, kind: Kind, sizes: np.ndarray, planar: bool) -> None:
        self.kind = kind
        #: For each sample, the highest Border that it has really been given.
        self.borders = np.zeros(sizes.shape[1], np.int64)
        self._planar = planar
        self._done: list[Window] = []
        self._open(sizes)

    @property
    def size(self) -> np.ndarray:
        return self._window.size

    def require(self, ok: np.ndarray, problem: str) -> None:
        """`problem` is a message in which {size} stands for the size of the first image that is not `ok`."""
        if not ok.all():
            row = int(np.broadcast_to(ok, self.size.shape).all(axis=0).argmin())
            raise BadSample(row, problem.replace("{size}", "{}x{}".format(*self.size[:, row])))

    def crop(self, corner: np.ndarray, size: np.ndarray) -> None:
        """The crop must lie within the image."""
        window = self._window
        window.origin = window.origin + window.step * corner
        window.size = self._zeros + size

    def flip(self, axis: int, chosen: np.ndarray) -> None:
        window = self._window
        window.origin, window.step = window.origin.copy(), window.step.copy()
        window.origin[axis] += chosen * window.step[axis] * (window.size[axis] - 1)
        window.step[axis] *= 1 - 2 * chosen

    def pad(self, before: np.ndarray, after: np.ndarray, border: Border, fill: tuple[float, ...]) -> None:
        self.require(self.size > 0, "an empty image ({size}) cannot be padded")
        if self._window.filter or self._window.border:
            self.flush()
        window = self._tighten()
        window.origin = window.origin - window.step * before
        window.size = window.size + (before + after)
        window.border = border
        if border == Border.CONSTANT:
            window.fill = Fill(fill, window.dtype, ())
        self.borders = np.maximum(self.borders, border * (before + after).any(axis=0))

    def resample(self, size: np.ndarray, filter: Filter) -> None:
        self.require((self.size > 0) & (size > 0), "an image of {size} cannot be resized to or from nothing")
        # Flips commute with the symmetric filters only: nearest breaks ties to one side.
        flipped = filter < Filter.BILINEAR and (self._window.step < 0).any()
        if self._window.filter or self._window.border or self._window.finish or flipped:
            self.flush()
        window = self._tighten()
        window.scaled = window.size = self._zeros + size
        window.origin = np.where(window.step < 0, window.size - 1, 0)
        window.filter = filter

    def convert(self, dtype: torch.dtype, scaling: Scaling) -> None:
        if dtype != self.kind.dtype:
            self.kind = self.kind._replace(dtype=dtype)
            self._window.dtype = dtype
            self.apply(Convert(dtype, scaling))

    def apply(self, operation: Convert | Normalize) -> None:
        window = self._window
        window.finish += (operation,)
        window.fill = window.fill and window.fill.then(operation)

    def flush(self) -> None:
        """Ends the current pass; what follows reads its output."""
        self._planar = self._planar or bool(self._window.finish)
        self._done.append(self._window.closed(self._planar))
        self._open(self.size)

    def windows(self) -> list[Window]:
        return [*self._done, self._window.closed(self.kind.is_tensor)]

    def _open(self, sizes: np.ndarray) -> None:
        self._zeros = zeros = np.zeros(sizes.shape, np.int64)
        self._window = _Draft(zeros, sizes, sizes, zeros, zeros + 1, sizes, self.kind.dtype)

    def _tighten(self) -> _Draft:
        """Shrinks the box to what is in view: borders and filters must not see what was cropped away."""
        window = self._window
        if window.origin is not self._zeros:
            origin = (window.step < 0) * (window.size - 1)
            window.start, window.origin = window.start + (window.origin - origin), origin
        window.extent = window.scaled = window.size
        return window
