"""Fits a window to the kernel in windows.cu."""

from enum import IntEnum

import torch

from .. import finishes, taps
from ..param_buffer import Kernel, ParamBuffer
from ..primitives import Convert, Images, Window
from ..stages import Stage
from .launch import MOST_ELEMENTS, Launcher, Program

_THREADS = 128
#: How many pixels of a column a thread makes. They share the column's taps.
_ROWS = 8
#: The kernel multiplies a source's side by an output's, in 32 bits.
_LONGEST_SIDE = 20_000
_INTEGERS = torch.uint8, torch.int16, torch.int32, torch.int64


class Finishing(IntEnum):
    #: A byte looks its output up.
    TABLE = 0
    #: A float32 is normalized, and perhaps rounded to 16 bits.
    FORMULA = 1
    #: An integer changes its width. Any other dtype moves as the integer of its width.
    CAST = 2


def program(stage: Stage) -> Program | None:
    """Return the program for a window, or None if the kernel cannot do it."""
    source, window, out, _ = stage
    assert isinstance(window, Window)
    longest = int(max(source.sizes.max(), window.geometry[2::3].max()))
    if longest > _LONGEST_SIDE or longest**2 * source.channels > MOST_ELEMENTS:
        return None
    if (finish := _finish(window, source)) is None:
        return None
    macros = {
        "SOURCE_BYTES": source.data.dtype.itemsize,
        "SOURCE_PLANAR": source.planar,
        "CHANNELS": source.channels,
        "FILTER": window.filter,
        "BORDER": window.border,
        "FINISHING": finish[0],
        "OUT_BYTES": window.dtype.itemsize,
        "OUT_PLANAR": out.planar,
        "TO_BFLOAT16": window.dtype == torch.bfloat16,
        "ROWS": _ROWS,
    }
    return Program("windows", _THREADS, tuple(macros.items()), contracts=True)


def prepare(stage: Stage, params: ParamBuffer, launch: Launcher) -> Kernel:
    """Return the kernel of a stage that has a `program`."""
    source, window, out, _ = stage
    assert isinstance(window, Window)
    _, finish = _finish(window, source) or (None, None)
    fill = finishes.colour(window.fill) if window.fill else None
    listed = taps.neighbours(window) if window.filter in taps.LISTED else None
    listed = taps.tabulated(window) if window.filter in taps.TABULATED else listed
    arrays = window.geometry, source.offsets, source.sizes, out.offsets, finish, fill, listed
    numbers = [0 if array is None else params.add(array) for array in arrays]
    # Blocks follow the mean size, and loop over a larger image: one outlier must not multiply them.
    count = len(source)
    blocks = max(1, -(-out.end // (count * out.channels * _THREADS * _ROWS)))
    numbers += *((0, 0) if listed is None else (listed[0, 0].nbytes, listed[0, 0, 0].size)), count, blocks
    return lambda data, target: launch(count * blocks, (params.data, data, target), numbers)


def _finish(window: Window, source: Images) -> tuple[Finishing, torch.Tensor | None] | None:
    dtype = source.data.dtype
    # The table is that of bytes, which are like bools only in how they convert.
    if dtype == torch.uint8 or (dtype == torch.bool and set(map(type, window.finish)) <= {Convert}):
        return Finishing.TABLE, finishes.table(window.finish, source.channels)
    if dtype == torch.float32:
        # The kernel rounds to 16 bits by itself.
        wide = window.dtype.is_floating_point and window.before_narrowing(dtype)
        terms = finishes.formula((wide or window).finish, dtype, source.channels)
        return None if terms is None else (Finishing.FORMULA, terms)
    integers = dtype in _INTEGERS and window.dtype in _INTEGERS
    casts = integers and window.finish == (Convert(window.dtype, "none"),)
    if not window.filter.blends and (casts or not window.finish):
        return Finishing.CAST, None
    return None
