"""Fits consecutive in-place ops to the kernel in inplace_ops.cu, which does all of them in one launch."""

from collections.abc import Sequence

import numpy as np
import torch

from ..blends import Blend
from ..elastic import Elastic
from ..inplace_ops import Blur, BoxBlur, Colour, InPlaceOp, Lookup, Patch, Sharpen, Warp
from ..opencv_ops import ShiftHSV, WarpAffine
from ..param_buffer import Kernel, ParamBuffer
from ..primitives import Images
from .launch import MOST_ELEMENTS, Launcher, Program

_THREADS = 512
_TYPES = Colour, Warp, Blur, Sharpen, Patch, BoxBlur, Lookup, WarpAffine, ShiftHSV, Blend, Elastic
#: The values of ELEMENT.
_ELEMENTS = {torch.uint8: 0, torch.bool: 0, torch.float32: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4}
_SETTINGS = 5


def program(images: Images) -> Program | None:
    """Return the program for these images, or None if the kernel cannot do them."""
    if int((images.sizes[0] * images.sizes[1]).max()) * images.channels > MOST_ELEMENTS:
        return None
    return Program("inplace_ops", _THREADS, (("ELEMENT", _ELEMENTS[images.data.dtype]),), contracts=False)


def prepare(images: Images, ops: Sequence[InPlaceOp], params: ParamBuffer, launch: Launcher) -> Kernel:
    """Return one kernel for all the ops, on images that have a `program`. It works in place."""
    rows = np.array([_row(op, images.channels, params) for op in ops], np.int64)
    itemsize = max(_scratch_itemsize(op, images) for op in ops)
    numbers = [*map(params.add, (images.offsets, images.sizes, rows))]
    numbers += len(images), images.channels, len(ops), itemsize
    count, nbytes = len(images), images.end * itemsize

    def run(data: torch.Tensor, target: torch.Tensor) -> None:
        scratch = torch.empty(nbytes, dtype=torch.uint8, device=data.device) if nbytes else data
        launch(count, (params.data, data, scratch), numbers)

    return run


def settings(op: InPlaceOp) -> tuple[int, ...]:
    """Return what holds for all samples and picks the kernel's branches. Its files say what they mean."""
    if isinstance(op, Colour | Sharpen):
        return op.backend, op.colours
    if isinstance(op, Warp):
        return op.backend, op.interpolation, op.grid, op.fused, op.fill is not None
    if isinstance(op, WarpAffine):
        return op.bilinear, op.border, op.fixed_point
    if isinstance(op, Blur):
        return op.radii
    if isinstance(op, Blend):
        return op.numbers.shape[1:]
    if isinstance(op, Elastic):
        return op.bilinear, op.fill is not None, op.weights.shape[2]
    return (op.adds, op.clips, op.numbers.shape[1]) if isinstance(op, Patch) else ()


def _row(op: InPlaceOp, channels: int, params: ParamBuffer) -> list[int]:
    """Return the fields of the kernel's `struct InPlaceOp`."""
    numbers, own, constants = op.numbers, [*settings(op)], 0
    if isinstance(op, Colour):
        own.append(numbers.shape[1])
    elif isinstance(op, Blur):
        numbers = numbers.astype(np.float32)
        own.append(numbers.shape[2])
    elif isinstance(op, BoxBlur):
        numbers = op.boxes()
    elif isinstance(op, Lookup):
        numbers = numbers.astype(np.uint8)
    elif isinstance(op, Warp | WarpAffine):
        constants = params.add(np.array(op.fill or (0,) * channels, np.float64))
    elif isinstance(op, Elastic):
        first = np.array((*op.scales, *(op.fill or (0,) * channels)), np.float64)
        constants = params.add(np.append(first.view(np.float32), op.weights.astype(np.float32)))
    elif isinstance(op, Patch):
        constants = params.add(np.array((op.sigma, *op.means), np.float64))
    offsets = params.add(op.chosen), params.add(numbers), constants
    padding = [0] * (_SETTINGS - len(own))
    return [_TYPES.index(type(op)), *offsets, numbers.nbytes // len(numbers), *own, *padding]


def _scratch_itemsize(op: InPlaceOp, images: Images) -> int:
    dtype = images.data.dtype
    if isinstance(op, Elastic):  # A copy, up to three bytes to align them, and three planes of floats.
        return -(-(dtype.itemsize * images.channels + 15) // (8 * images.channels)) * 8
    if isinstance(op, Blur):
        return torch.float32.itemsize
    return dtype.itemsize if isinstance(op, Warp | WarpAffine | Sharpen | BoxBlur) else 0
