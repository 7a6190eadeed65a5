"""Fits a run of edits to the kernel in inplace_ops.cu, which does all of them in one launch."""

from collections.abc import Sequence

import numpy as np
import torch

from ..inplace_ops import Blur, Colour, InPlaceOp, Patch, Sharpen, Warp
from ..param_buffer import Kernel, ParamBuffer
from ..primitives import Images
from .launch import MOST_ELEMENTS, Launcher, Program

_THREADS = 512
_KINDS = Colour, Warp, Blur, Sharpen, Patch
#: The values of ELEMENT.
_ELEMENTS = {torch.uint8: 0, torch.bool: 0, torch.float32: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4}
_SETTINGS = 5


def program(images: Images) -> Program | None:
    """None for images that the kernel cannot do."""
    if int((images.sizes[0] * images.sizes[1]).max()) * images.channels > MOST_ELEMENTS:
        return None
    return Program("inplace_ops", _THREADS, (("ELEMENT", _ELEMENTS[images.data.dtype]),), contracts=False)


def prepare(images: Images, edits: Sequence[InPlaceOp], params: ParamBuffer, launch: Launcher) -> Kernel:
    """As `torch_edits.prepare`, for images that have a `program`."""
    rows = np.array([_row(edit, images.channels, params) for edit in edits], np.int64)
    itemsize = max(_scratch_itemsize(edit, images.data.dtype) for edit in edits)
    numbers = [*map(params.add, (images.offsets, images.sizes, rows))]
    numbers += len(images), images.channels, len(edits), itemsize
    count, nbytes = len(images), images.end * itemsize

    def run(data: torch.Tensor, target: torch.Tensor) -> None:
        scratch = torch.empty(nbytes, dtype=torch.uint8, device=data.device) if nbytes else data
        launch(count, (params.data, data, scratch), numbers)

    return run


def settings(edit: InPlaceOp) -> tuple[int, ...]:
    """What holds for all samples, and picks the kernel's branches. The kernel's files say what they mean."""
    if isinstance(edit, Colour | Sharpen):
        return edit.backend, edit.colours
    if isinstance(edit, Warp):
        return edit.backend, edit.interpolation, edit.grid, edit.fused, edit.fill is not None
    if isinstance(edit, Blur):
        return edit.radii
    assert isinstance(edit, Patch)
    return edit.adds, edit.clips


def _row(edit: InPlaceOp, channels: int, params: ParamBuffer) -> list[int]:
    """The kernel's `InPlaceOp`."""
    numbers, own, constants = edit.numbers, [*settings(edit)], 0
    if isinstance(edit, Colour):
        own.append(numbers.shape[1])
    elif isinstance(edit, Blur):
        numbers = numbers.astype(np.float32)
        own.append(numbers.shape[2])
    elif isinstance(edit, Warp):
        constants = params.add(np.array(edit.fill or (0,) * channels, np.float64))
    elif isinstance(edit, Patch):
        constants = params.add(np.array((edit.sigma, *edit.means), np.float64))
    places = params.add(edit.chosen), params.add(numbers), constants
    return [
        _KINDS.index(type(edit)),
        *places,
        numbers.nbytes // len(numbers),
        *own,
        *[0] * (_SETTINGS - len(own)),
    ]


def _scratch_itemsize(edit: InPlaceOp, dtype: torch.dtype) -> int:
    if isinstance(edit, Blur):
        return torch.float32.itemsize
    return dtype.itemsize if isinstance(edit, Warp | Sharpen) else 0
