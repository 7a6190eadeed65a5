"""Quick digests of what arrays hold, for the check at each epoch's start."""

import array as typed_arrays
import ctypes
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64_intdigest as checksum

from ...introspect.values import is_unread

#: An array is read whole up to this size, or if its rows are this short. That covers labels and boxes.
_WHOLE_BYTES = 16 << 20
_SHORT_ROW = 64
_SHORT_ARRAY = 1024
_SCATTERED = 1024
_FEW = 64
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_NUMPY_DTYPES = (*_INTEGERS, torch.float16, torch.float32, torch.float64)
#: A `multiprocessing.Value` holds one of the last two.
_BUFFERS = (bytearray, typed_arrays.array, ctypes.Array, ctypes._SimpleCData)


class _Tensors(NamedTuple):
    edits: list[int]
    contents: list[Any]


def contents_in(reading: Any) -> Any:
    """Return a reading without torch's count of edits, which also rises when one is undone."""
    return reading.contents if type(reading) is _Tensors else reading


def reader_of(group: list[Any]) -> Callable[[], Any] | None:
    """Return a function that digests these objects of one class, or None if they are not arrays."""
    first, pandas = group[0], sys.modules.get("pandas")
    if isinstance(first, torch.Tensor):
        return partial(_tensors, [tensor for tensor in group if not tensor.is_inference()], group[:_FEW])
    if isinstance(first, np.ndarray):
        return _arrays([array for array in group if not _is_mapped(array)])
    if isinstance(first, Image.Image):
        loaded = [image for image in group if not is_unread(image)] if len(group) <= _FEW else []
        return lambda: [checksum(image.tobytes()) for image in loaded]
    if isinstance(first, torch.Generator):
        return lambda: [generator.initial_seed() for generator in group]
    if isinstance(first, _BUFFERS):
        return lambda: [checksum(bytes(value)) for value in group]
    if pandas and isinstance(first, pandas.DataFrame):
        return lambda: [(name, _digest(np.asarray(c))) for table in group for name, c in table.items()]
    if pandas and isinstance(first, pandas.Series):
        return lambda: [_digest(np.asarray(column)) for column in group]
    return None


def objects_in(group: list[Any]) -> Iterator[Any]:
    """Yield the Python objects in arrays and tables. A digest shows only whether one is replaced."""
    pandas = sys.modules.get("pandas")
    for value in group:
        is_table = pandas and isinstance(value, pandas.DataFrame)
        for column in [column for _, column in value.items()] if is_table else [value]:
            is_array = isinstance(column, np.ndarray) or (pandas and isinstance(column, pandas.Series))
            if is_array and column.dtype == object:
                yield from np.asarray(column).flat


def _tensors(counted: list[torch.Tensor], read: list[torch.Tensor]) -> Any:
    """Return edit counts and digests: torch does not count edits that go through numpy or `.data`."""
    plain = (t.detach() for t in read if t.is_cpu and t.layout == torch.strided and not t.is_nested)
    bits = (t.view(torch.int16) if t.dtype == torch.bfloat16 else t for t in plain)
    numbers = (t.as_subclass(torch.Tensor).numpy(force=True) for t in bits if t.dtype in _NUMPY_DTYPES)
    return _Tensors([tensor._version for tensor in counted], list(map(_digest, numbers)))


def _arrays(arrays: list[np.ndarray]) -> Callable[[], Any]:
    if len(arrays) <= _FEW:
        return lambda: list(map(_digest, arrays))
    whole = sum(array.nbytes for array in arrays) <= _WHOLE_BYTES
    views, others = [], []
    for array in arrays:
        if array.dtype.hasobject or not array.flags.c_contiguous:
            others.append(array)
            continue
        flat = np.asarray(array).reshape(-1).view(np.uint8)
        is_short, middle = whole or len(flat) <= _SHORT_ARRAY, len(flat) // 2
        views.append((flat if is_short else flat[middle : middle + _SHORT_ROW]).data)
    return lambda: (list(map(checksum, views)), [_digest(array, _SHORT_ARRAY) for array in others])


def _is_mapped(array: Any) -> bool:
    """Return whether it is a read-only map. Its file is the source, and reading it would go to the disk."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, np.memmap) and array.mode == "r"


def _digest(array: np.ndarray, most: int = _WHOLE_BYTES) -> Any:
    if array.dtype.hasobject:
        return array.tolist()
    if array.nbytes <= most or array.nbytes <= _SHORT_ROW * len(array) or array.ndim == 1:
        return checksum(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    # The centre of every row shows a replaced sample, and a scatter shows an edit to them all.
    axes = sorted(range(1, array.ndim), key=lambda axis: -array.strides[axis])
    array = np.asarray(array).transpose(0, *axes)
    centre = tuple(side // 2 for side in array.shape[1:])
    if array.flags.c_contiguous:  # Eight bytes cost no more than one.
        start = min(int(np.ravel_multi_index(centre, array.shape[1:])) * array.itemsize, array[0].nbytes - 8)
        centres = array.reshape(len(array), -1).view(np.uint8)[:, start : start + 8].view(np.uint64)[:, 0]
    else:
        centres = array[(slice(None), *centre)]
    scatter = np.arange(min(_SCATTERED, most // _SHORT_ROW)) * 2_654_435_761 % array.size
    return checksum(centres.copy().tobytes() + array[np.unravel_index(scatter, array.shape)].tobytes())
