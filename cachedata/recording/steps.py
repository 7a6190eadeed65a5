"""Recorded calls as the kernels' primitives. A step's numbers differ between samples, and its kind does not.

Each function gets the batch, the numbers as [number, sample], and then the rest of the kind.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.inplace_ops import Backend, Blur, Colour, Lookup, Op, Patch, Sharpen
from ..kernels.primitives import Border, Filter, Normalize, Pointwise
from ..transforms.lowering import Lowering
from ..transforms.rules import matrices
from ..transforms.rules.resizes import pil_resize
from ..transforms.rules.stencils import pil_blur
from ..transforms.rules.warps import Warper


class Step(NamedTuple):
    #: One of the functions below, and its other arguments.
    kind: tuple[Any, ...]
    numbers: Any = ()


def crop(batch: Lowering, numbers: np.ndarray) -> None:
    """The numbers are top, left, height and width."""
    batch.crop(numbers[:2], numbers[2:])


def flip(batch: Lowering, numbers: np.ndarray, axis: int) -> None:
    batch.flip(axis, batch.among())


def pad(batch: Lowering, numbers: np.ndarray, border: Border, fill: tuple[float, ...]) -> None:
    """The numbers are top, left, bottom and right."""
    batch.pad(numbers[:2], numbers[2:], border, fill * (batch.spec.channels // len(fill)))


def resize(batch: Lowering, size: np.ndarray, filter: Filter) -> None:
    pil_resize(batch, size, filter)


def resample(batch: Lowering, size: np.ndarray, filter: Filter) -> None:
    batch.resample(size, filter)


def warp(batch: Lowering, numbers: np.ndarray, name: str, fill: tuple[float, ...], resizes: bool) -> None:
    """The numbers are the result's height and width, and PIL's six or eight coefficients."""
    warper, size = Warper(batch.spec, Backend.PIL, name, fill), numbers[:2].astype(np.int64)
    last_row = np.array([[0], [0], [1]])[len(numbers) - 8 :].repeat(numbers.shape[1], axis=1)
    matrix = np.vstack((numbers[2:], last_row)).reshape(3, 3, -1)
    if len(numbers) > 8:
        warper.apply_perspective(batch, matrix)
    elif resizes:
        size = np.where(batch.among(), size, batch.size)
        warper.apply_affine(batch, matrices.shifted(matrix, (size - batch.size)[::-1] / 2), size)
    else:
        warper.apply_affine(batch, matrix)


def colour(batch: Lowering, numbers: np.ndarray, backend: Backend) -> None:
    """The numbers are an Op and its amount."""
    batch.add_inplace(Colour(batch.among(), numbers.T[:, None].astype(float), backend, batch.spec.channels))


def lookup(batch: Lowering, tables: np.ndarray) -> None:
    batch.add_inplace(Lookup(batch.among(), tables.T.reshape(-1, batch.spec.channels, 256)))


def box_blur(batch: Lowering, radii: np.ndarray, gaussian: bool) -> None:
    pil_blur(batch, radii, gaussian)


def blur(batch: Lowering, sigmas: np.ndarray, radii: tuple[int, int]) -> None:
    """Torchvision's Gaussian blur. Pairs are vertical and horizontal."""
    distances = np.arange(max(radii) + 1)
    weights = np.exp(-0.5 * (distances / sigmas.T[:, :, None]) ** 2) * (distances <= np.c_[list(radii)])
    batch.add_inplace(Blur(batch.among(), weights / (2 * weights.sum(axis=2, keepdims=True) - 1), radii))


def sharpen(batch: Lowering, factors: np.ndarray) -> None:
    batch.add_inplace(Sharpen(batch.among(), factors[0].astype(float), Backend.PIL, batch.spec.channels))


def erase(batch: Lowering, boxes: np.ndarray, values: tuple[float, ...]) -> None:
    batch.add_inplace(Patch(batch.among(), np.vstack((boxes, 0 * boxes[:2])).T.astype(float), values))


def pick(batch: Lowering, numbers: np.ndarray, channels: tuple[int, ...]) -> None:
    batch.pick_channels(np.array(channels)[:, None])


def finish(batch: Lowering, numbers: np.ndarray, operation: Pointwise | Normalize, cls: type) -> None:
    """`cls` keeps apart the operations that are equal as tuples."""
    batch.apply(operation)


#: These change the channels or the dtype, so only samples that all have them can be made together.
FOR_ALL: frozenset[Callable[..., None]] = frozenset({pick, finish})


def is_exact(step: Step) -> bool:
    return step.kind[0] in (crop, flip, pad, lookup) or step.kind == (resize, Filter.NEAREST_PIL)


def colouring(op: Op, amount: float = 0, backend: Backend = Backend.PIL) -> Step:
    return Step((colour, backend), (op, amount))


def finishing(operation: Pointwise | Normalize) -> Step:
    return Step((finish, operation, type(operation)))


def placing(size: tuple[int, int], box: tuple[int, ...], fill: tuple[float, ...]) -> tuple[Step, ...] | None:
    """Return the steps that show a box of an image of `size`, with `fill` where it reaches outside.

    Both are as PIL gives them, with x first. Return None if it shows nothing of the image.
    """
    left, top, right, bottom = max(box[0], 0), max(box[1], 0), min(box[2], size[0]), min(box[3], size[1])
    if left >= right or top >= bottom:
        return None
    cropping = Step((crop,), (top, left, bottom - top, right - left))
    margins = top - box[1], left - box[0], box[3] - bottom, box[2] - right
    return (cropping, Step((pad, Border.CONSTANT, fill), margins)) if any(margins) else (cropping,)


class Arithmetic(NamedTuple):
    """A `Pointwise` call of a tensor's method, with a number or with one number for each channel."""

    method: str
    operand: float | tuple[float, ...]
    #: That of a tensor, or else the class of the number.
    operand_type: Any
    dtype: torch.dtype

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        operand: Any = self.operand
        if isinstance(self.operand_type, torch.dtype):
            operand = torch.tensor(operand, dtype=self.operand_type, device=batch.device)
            operand = operand.view(-1, 1, 1) if operand.ndim else operand
        return getattr(batch, self.method)(operand)
