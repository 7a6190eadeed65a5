"""Pickling of lambdas, local classes and a notebook's definitions, which a spawned process cannot import."""

import inspect
import io
import pickle
import sys
import threading
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from .log import ignoring_errors

_Ints = tuple[int, ...]
_HANDLES = "multiprocessing.", "cachedata.storage.memory", "cachedata.storage.keyed"
_state = threading.local()


def is_packing() -> bool:
    """Return whether one of this module's picklers is running on this thread."""
    return getattr(_state, "packing", False)


def dumps(value: Any, reducers: Mapping[type, Any] | None = None) -> bytes:
    """Pickle for `pickle.loads`: code that can be imported by its name, and other code by value."""
    with _packing(), io.BytesIO() as file:
        starting = get_spawning_popen()
        if reducers is None:  # With multiprocessing's, tensors and shared values stay shared.
            reducers = {} if starting is None else ForkingPickler(file).dispatch_table
        (pickler := _Pickler(file, reducers)).dump(value)
        if starting is not None:
            # A tensor that was made just to be pickled, as a generator's state is, lives in the memo alone.
            # Its descriptor must stay open until the process has inherited it.
            vars(starting).setdefault("cachedata_memos", []).append(pickler.memo.copy())
        return file.getvalue()


def dumps_for_cluster(value: Any) -> bytes:
    """Pickle for a process that has another `__main__`, and the same files."""
    with _packing(), io.BytesIO() as file:
        _ClusterPickler(file).dump(value)
        return file.getvalue()


def needs_packing(value: Any) -> bool:
    """Return whether a value refers to a function or a class that another process could not import."""
    finder = _LocalCodeFinder()
    with _packing(), ignoring_errors("looking for local code"):  # The real pickler will say what is wrong.
        finder.dump(value)
    return finder.found


@contextmanager
def _packing() -> Iterator[None]:
    outer, _state.packing = is_packing(), True
    try:
        yield
    finally:
        _state.packing = outer


class _ClusterPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Reduce a memory-mapped array to its file's name. Pickle would send all that is in the file."""
        whole = value
        while issubclass(type(whole), np.ndarray) and isinstance(whole.base, np.ndarray):
            whole = whole.base
        if type(whole) is not np.memmap or not whole.filename or whole.mode == "c" or not value.size:
            return super().reducer_override(value)
        start = whole.offset + value.ctypes.data - whole.ctypes.data
        return _mapped, (whole.filename, type(value), value.shape, value.dtype, start, value.strides)


def _mapped(file: str, cls: type, shape: _Ints, dtype: np.dtype, start: int, strides: _Ints) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, mode="r"), start, strides).view(cls)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, reducers: Mapping[type, Any]) -> None:
        self.dispatch_table = ChainMap(dict(reducers), cloudpickle.Pickler.dispatch_table)
        super().__init__(file)

    def reducer_override(self, value: Any) -> Any:
        if _is_code(value) and value.__module__ == "__main__" and _is_importable(value):
            return NotImplemented
        return super().reducer_override(value)


class _LocalCodeFinder(pickle.Pickler):
    found = False

    def __init__(self) -> None:
        super().__init__(self)

    def write(self, data: bytes) -> None:
        """Discard the output: this pickler is its own file."""

    def reducer_override(self, value: Any) -> Any:
        if _is_code(value):
            self.found |= not _is_importable(value)
            return NotImplemented
        # These are large, or hand over a descriptor each time that they are pickled.
        is_handle = type(value).__module__.startswith(_HANDLES)
        return (int, ()) if is_handle or isinstance(value, np.ndarray | torch.Tensor) else NotImplemented


def _is_code(value: Any) -> bool:
    return type(value) is FunctionType or issubclass(type(value), type)


def _is_importable(code: Any) -> bool:
    module = sys.modules.get(code.__module__)
    found: Any = module
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is not code:
        return code.__module__ == "builtins"
    if code.__module__ != "__main__":
        return True
    if not getattr(module, "__file__", None):
        return False
    try:  # A spawned process runs the script again, but not what is under `if __name__ == "__main__"`.
        return "." in code.__qualname__ or not inspect.getsourcelines(code)[0][0][0].isspace()
    except (OSError, TypeError):
        return True
