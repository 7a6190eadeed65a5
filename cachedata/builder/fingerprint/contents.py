"""Digests of what arrays, tables and objects written in C hold, for the check between epochs."""

import array as typed_arrays
import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as checksum

from ...introspect.libraries import is_users
from ...introspect.values import is_unread
from ...runtime.platform.writes import WriteWatch, is_on_disk

#: From this size, an array is read again only if the kernel does not rule out a write.
_WATCHED_BYTES = 4 << 20
#: Of a larger file that is mapped for writing, only the centre of each row is read.
_MAPPED_BYTES = 1 << 30
_COPIED_BYTES = 16 << 20
#: An array of this size may be a switch or a counter.
_TINY_BYTES = 64
_FEW = 64
#: A longer array of objects is compared by their addresses.
_MOST_OBJECTS = 1024
#: A `multiprocessing.Value` holds one of the last two.
_BUFFERS = (bytearray, memoryview, typed_arrays.array, ctypes.Array, ctypes._SimpleCData)


class _Tensors(NamedTuple):
    edits: list[int]
    contents: Any


def contents_in(reading: Any) -> Any:
    """Return a reading without torch's count of edits, which also rises when one is undone."""
    return reading.contents if type(reading) is _Tensors else reading


def reader_of(group: list[Any]) -> Callable[[], Any] | None:
    """Return a function that digests these objects of one class, or None if they are not arrays."""
    first, pandas, digest = group[0], sys.modules.get("pandas"), _ArrayDigest()
    if isinstance(first, torch.Tensor):
        return _tensors(group, digest)
    if isinstance(first, np.ndarray):
        return _arrays([array for array in group if not _is_mapped(array)], digest)
    if isinstance(first, Image.Image):
        return _images(group)
    if isinstance(first, torch.Generator):
        return lambda: [generator.initial_seed() for generator in group]
    if isinstance(first, _BUFFERS):
        return lambda: [checksum(bytes(value)) for value in group]
    if pandas and isinstance(first, pandas.DataFrame | pandas.Series):
        return lambda: [_table(table, digest) for table in group]
    return None


def state_reader_of(value: Any) -> Callable[[], Any] | None:
    """Return a function that digests an object whose C code gives its state to pickle, as a tokenizer's.

    For a connection to SQLite, it reads what tells of edits that are not in any file.
    """
    if (sqlite := sys.modules.get("sqlite3")) and issubclass(type(value), (sqlite.Connection, sqlite.Cursor)):
        return _edits_through(value.connection if isinstance(value, sqlite.Cursor) else value, sqlite.Error)
    owner = next(cls for cls in type(value).__mro__ if "__getstate__" in vars(cls))
    method = vars(owner)["__getstate__"]
    if type(method) is FunctionType or not is_users(owner.__module__):
        return None
    return lambda: _state(value.__getstate__())


def _edits_through(connection: Any, error: type[Exception]) -> Callable[[], Any]:
    latest = None

    def read() -> Any:
        nonlocal latest
        with suppress(error):  # The cache outlives a connection that has been closed.
            edits = connection.total_changes
            latest = edits, bool(edits) and connection.in_transaction  # A rollback does not lower the count.
        return latest

    return read


def _state(state: Any) -> Any:
    if isinstance(state, tuple | list):
        return list(map(_state, state))
    if isinstance(state, dict):
        return _state(list(state.items()))
    if isinstance(state, bytes | np.ndarray):
        return checksum(state if isinstance(state, bytes) else state.tobytes())
    return repr(state) if isinstance(state, str | int | float) else None


def is_tiny(group: list[Any]) -> bool:
    """Return whether this is one value that is quick enough to read for each sample."""
    first = group[0]
    if len(group) == 1 and type(first) in (torch.Tensor, np.ndarray):
        return getattr(first, "layout", torch.strided) == torch.strided and first.nbytes <= _TINY_BYTES
    return len(group) == 1 and isinstance(first, ctypes._SimpleCData)


def objects_in(group: list[Any]) -> Iterator[Any]:
    """Yield the Python objects in arrays and tables. A digest shows only whether one is replaced."""
    pandas = sys.modules.get("pandas")
    for value in group:
        is_table = pandas and isinstance(value, pandas.DataFrame | pandas.Series)
        for array in [part for _, parts in _columns(value) for part in parts] if is_table else [value]:
            if isinstance(array, np.ndarray) and array.dtype == object:
                yield from np.asarray(array).flat


def _columns(table: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each column's name, and what its values are kept in. Converting them would take long."""
    for name, column in table.items() if table.ndim == 2 else [(None, table)]:
        values = column.array
        parts = [getattr(values, part, None) for part in ("_pa_array", "_ndarray", "_data", "_mask")]
        parts = parts[:1] if parts[0] is not None else [part for part in parts if part is not None]
        categories = [values.categories.tolist()] if column.dtype == "category" else []
        yield (name, str(column.dtype)), [*(parts or [values.tolist()]), *categories]


def _table(table: Any, digest: "_ArrayDigest") -> Any:
    # An Arrow array and an index never change. They are replaced.
    columns = [
        (name, [digest(np.asarray(part)) if isinstance(part, np.ndarray) else part for part in parts])
        for name, parts in _columns(table)
    ]
    return _Index(table.index), columns


class _Index:
    def __init__(self, index: Any) -> None:
        self.index = index

    def __eq__(self, other: Any) -> bool:
        return self.index.equals(other.index)


def _tensors(group: list[torch.Tensor], digest: "_ArrayDigest") -> Callable[[], Any]:
    """Read edit counts and digests: torch does not count edits that go through numpy or `.data`."""
    counted = [tensor for tensor in group if not tensor.is_inference()]
    plain = [t for t in group if t.is_cpu and t.layout == torch.strided and not t.is_nested]
    plain = [tensor for tensor in plain if not tensor.is_quantized]
    views: dict[tuple[int, ...], Callable[[], Any]] = {}

    def read() -> _Tensors:
        if (addresses := tuple(map(torch.Tensor.data_ptr, plain))) not in views:
            views.clear()
            views[addresses] = _arrays(list(map(_bits, plain)), digest)
        return _Tensors([tensor._version for tensor in counted], views[addresses]())

    return read


def _bits(tensor: torch.Tensor) -> np.ndarray:
    """Return a view of its memory. Unlike `numpy()`, this leaves the tensor free to be resized."""
    return np.asarray(_Memory(tensor))


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self.storage = tensor.untyped_storage()
        if tensor.numel() and not tensor.data_ptr():
            raise ValueError("The tensor has no memory of its own.")
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{size}",
            "data": (tensor.data_ptr() or id(self), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }


def _arrays(arrays: list[np.ndarray], digest: "_ArrayDigest") -> Callable[[], Any]:
    views, others = [], []
    for array in map(np.asarray, arrays):
        is_short = array.nbytes < _WATCHED_BYTES and (len(arrays) > _FEW or array.nbytes <= _TINY_BYTES)
        if is_short and array.flags.c_contiguous and not array.dtype.hasobject:
            views.append(array.reshape(-1).view(np.uint8).data)
        else:
            others.append(array)
    return lambda: (list(map(checksum, views)), list(map(digest, others)))


def _images(images: list[Image.Image]) -> Callable[[], Any]:
    """Read all pixels. One that was not decoded at first is unchanged for as long as it equals its file."""
    unread = {id(image) for image in images if is_unread(image)}
    as_in_file: dict[int, Any] = {}

    def digest(image: Any) -> Any:
        if id(image) not in unread:
            return _pixels(image)
        if is_unread(image) or not getattr(image, "filename", None):
            return is_unread(image)
        if id(image) not in as_in_file:
            with Image.open(image.filename) as again:
                as_in_file[id(image)] = _pixels(again)
        return _pixels(image) == as_in_file[id(image)]

    return lambda: list(map(digest, images))


def _pixels(image: Image.Image) -> int:
    palette = image.getpalette() if image.mode in ("P", "PA") else None
    return checksum(image.tobytes(), hash((image.mode, image.size, *(palette or ()))) % 2**64)


def _is_mapped(array: Any) -> bool:
    """Return whether it is a read-only map. Its file is the source, and reading it would go to the disk."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, np.memmap) and array.mode == "r"


class _ArrayDigest:
    """A function that digests an array, and remembers the result for a large one until it is written to."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[WriteWatch, Any]] = {}

    def __call__(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject and (array.dtype != object or array.size <= _MOST_OBJECTS):
            return array.tolist()
        if array.nbytes < _WATCHED_BYTES:
            return array.shape, checksum(array.tobytes())
        start, end = _bounds(array)
        if end - start > _MAPPED_BYTES and array.ndim > 1 and is_on_disk(start):
            return checksum(array[(slice(None), *(side // 2 for side in array.shape[1:]))].tobytes())
        key = start, array.shape, array.strides
        watch, known = self._known.get(key) or (WriteWatch(start, end), None)
        if watch.may_be_written():
            self._known.pop(key, None)  # An interruption must not leave the old digest with a reset watch.
            watch.reset()
            known = array.shape, _checksum_of(array)
            self._known[key] = watch, known
        return known


def _bounds(array: np.ndarray) -> tuple[int, int]:
    reaches = [stride * (side - 1) for stride, side in zip(array.strides, array.shape, strict=True)]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _checksum_of(array: np.ndarray) -> int:
    start, end = _bounds(array)
    if end - start <= array.nbytes:  # It has no gaps, or its rows overlap.
        return checksum(memoryview((ctypes.c_char * (end - start)).from_address(start)))
    total, rows = xxh3_64(), max(1, _COPIED_BYTES * len(array) // array.nbytes)
    for row in range(0, len(array), rows):
        total.update(array[row : row + rows].tobytes())
    return total.intdigest()
