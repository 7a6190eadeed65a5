"""Folds a run of steps into as few passes over the pixels as give the same result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..kernels.blends import Mix
from ..kernels.inplace_ops import Colour, InPlaceOp
from ..kernels.primitives import (
    Border,
    Convert,
    Fill,
    Filter,
    Finish,
    Normalize,
    Pass,
    Planes,
    Pointwise,
    Scaling,
    Window,
    dtype_after,
)
from .specs import InputSpec


class BadSample(ValueError):
    """The error of a step that cannot take the sample in `row`. Torchvision would have raised too."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


@dataclass
class _OpenWindow:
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

    def __init__(self, spec: InputSpec, sizes: np.ndarray, planar: bool) -> None:
        self.spec = spec
        #: For each sample, the highest Border that it has really been given.
        self.borders = np.zeros(sizes.shape[1], np.int64)
        #: What the boxes of a joint call drew, for its other members. Those come after them.
        self.shared: dict[Any, Any] = {}
        self._planar = planar
        self._done: list[Pass] = []
        #: The samples that steps apply to, if not all.
        self._chosen: np.ndarray | None = None
        self._open(sizes)

    @property
    def size(self) -> np.ndarray:
        return self._window.size

    @contextmanager
    def only(self, chosen: np.ndarray) -> Iterator[None]:
        """Apply the block's steps to the chosen samples only.

        The steps run even if no sample is left. Where the passes end can show in the last bit of a
        resampling, and that must not depend on what the rest of the batch drew.
        """
        outer, self._chosen = self._chosen, self.among(chosen)
        try:
            yield
        finally:
            self._chosen = outer

    def among(self, chosen: np.ndarray | bool = True) -> np.ndarray:
        """Return which of the chosen samples the enclosing `only` blocks leave."""
        return chosen & (np.ones(len(self.borders), bool) if self._chosen is None else self._chosen)

    def _where_chosen(self, value: np.ndarray, otherwise: np.ndarray | int) -> np.ndarray:
        return value if self._chosen is None else np.where(self._chosen, value, otherwise)

    def require(self, ok: np.ndarray, problem: str) -> None:
        """Raise BadSample for the first image that is not `ok`. In `problem`, {size} stands for its size."""
        if not (ok := self._where_chosen(ok, True)).all():
            row = int(np.broadcast_to(ok, self.size.shape).all(axis=0).argmin())
            raise BadSample(row, problem.replace("{size}", "{}x{}".format(*self.size[:, row])))

    def crop(self, corner: np.ndarray, size: np.ndarray) -> None:
        """Crop to a box, which must lie within the image."""
        window = self._window
        window.origin = window.origin + window.step * self._where_chosen(corner, 0)
        window.size = self._zeros + self._where_chosen(size, window.size)

    def flip(self, axis: int, chosen: np.ndarray) -> None:
        window, chosen = self._window, self._where_chosen(chosen, False)
        window.origin, window.step = window.origin.copy(), window.step.copy()
        window.origin[axis] += chosen * window.step[axis] * (window.size[axis] - 1)
        window.step[axis] *= 1 - 2 * chosen

    def pad(self, before: np.ndarray, after: np.ndarray, border: Border, fill: tuple[float, ...]) -> None:
        self.require(self.size > 0, "an empty image ({size}) cannot be padded")
        if self._window.filter or self._window.border:
            self.flush()
        window, before, after = self._tighten(), self._where_chosen(before, 0), self._where_chosen(after, 0)
        window.origin = window.origin - window.step * before
        window.size = window.size + (before + after)
        window.border = border
        if border == Border.CONSTANT:
            window.fill = Fill(fill, window.dtype, ())
        self.borders = np.maximum(self.borders, border * (before + after).any(axis=0))

    def resample(self, size: np.ndarray, filter: Filter) -> None:
        self.require((self.size > 0) & (size > 0), "an image of {size} cannot be resized to or from nothing")
        flipped = not filter.is_symmetric and (self._window.step < 0).any()
        if self._window.filter or self._window.border or self._window.finish or flipped:
            self.flush()
        window = self._tighten()
        window.scaled = window.size = self._zeros + self._where_chosen(size, window.size)
        window.origin = np.where(window.step < 0, window.size - 1, 0)
        window.filter = filter

    def convert(self, dtype: torch.dtype, scaling: Scaling) -> None:
        if dtype != self.spec.dtype:
            self.apply(Convert(dtype, scaling))

    def apply(self, operation: Pointwise | Normalize) -> None:
        window = self._window
        window.dtype = dtype_after(operation, window.dtype)
        self.spec = self.spec._replace(dtype=window.dtype)
        window.finish += (operation,)
        window.fill = window.fill and window.fill.then(operation)

    def add_inplace(self, op: InPlaceOp) -> None:
        """Add an in-place op."""
        op = op if self._chosen is None else op.among(self._chosen)
        self._materialize()
        if not op.chosen.any():
            return
        last = self._done[-1]
        if isinstance(op, Colour) and isinstance(last, Colour) and last.backend == op.backend:
            self._done[-1] = last.then(op)
        else:
            self._done.append(op)

    def mix(self, weights: np.ndarray, change: Callable[["Lowering"], None]) -> None:
        """Sum copies of each image, by [copies, batch] weights. `change` adds in-place ops to the copies."""
        copies = Lowering(self.spec, self.size.repeat(len(weights), axis=1), planar=True)
        change(copies)
        ops = tuple(work for work in copies._done if isinstance(work, InPlaceOp))
        self.add_inplace(Mix(self.among(), weights.T, ops))

    def pick_channels(self, picks: np.ndarray) -> None:
        """Reorder, drop or repeat channels. `picks` is [channels, batch], or broadcasts to that."""
        self._materialize()
        picks = self._where_chosen(picks + self._zeros[0], np.arange(len(picks))[:, None])
        self._done.append(Planes(picks.T))
        self.spec = self.spec._replace(channels=len(picks))

    def forget_info(self, chosen: np.ndarray | bool = True) -> None:
        """Note that a step makes a new PIL image without the old one's `info`, as a mirrored border does."""
        if self.spec.type == "pil":
            self.borders = np.maximum(self.borders, Border.SYMMETRIC * self.among(chosen))

    def _materialize(self) -> None:
        """Give the images, as they are now, planar memory of their own."""
        if not self._is_materialized(planar=True):
            self._planar = True
            self.flush()

    def _is_materialized(self, planar: bool) -> bool:
        untouched = self._window.origin is self._zeros and not self._window.finish
        return untouched and bool(self._done) and self._planar == planar

    def flush(self) -> None:
        """End the current pass; what follows reads its output."""
        self._planar = self._planar or bool(self._window.finish)
        self._done.append(self._window.closed(self._planar))
        self._open(self.size)

    def passes(self) -> list[Pass]:
        planar = self.spec.type not in ("pil", "array")
        return self._done if self._is_materialized(planar) else [*self._done, self._window.closed(planar)]

    def _open(self, sizes: np.ndarray) -> None:
        self._zeros = zeros = np.zeros(sizes.shape, np.int64)
        self._window = _OpenWindow(zeros, sizes, sizes, zeros, zeros + 1, sizes, self.spec.dtype)

    def _tighten(self) -> _OpenWindow:
        """Shrink the box to what is in view: borders and filters must not see what was cropped away."""
        window = self._window
        if window.origin is not self._zeros:
            origin = (window.step < 0) * (window.size - 1)
            window.start, window.origin = window.start + (window.origin - origin), origin
        window.extent = window.scaled = window.size
        return window
