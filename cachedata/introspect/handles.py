"""Finds what a forked process cannot use as its parent does: connections, decoders, threads and the like."""

import ctypes
import io
import socket
import subprocess
import threading
from collections.abc import Iterable
from concurrent.futures import Executor
from multiprocessing.connection import Connection
from types import FunctionType, ModuleType
from typing import Any

from .libraries import is_library, is_users
from .objects import MOST_OBJECTS, breadth_first, neighbours

_SHARED = socket.socket, Connection, subprocess.Popen, threading.Thread, Executor, ctypes.c_void_p
_FILES = io.FileIO, io.BufferedRandom, io.BufferedReader, io.TextIOWrapper
_PICKLING = "__reduce_ex__", "__reduce__", "__getstate__"
#: These read through memory maps, or at positions that they give with each call.
_FORKABLE = "h5py", "lmdb", "safetensors"


def first_handle(roots: Iterable[Any]) -> Any:
    """Return such an object that one of `roots` leads to, or None."""
    seen: dict[int, Any] = {}
    found = (obj for root in roots for obj in breadth_first([root], _parts, seen, len(seen) + MOST_OBJECTS))
    return next(filter(_is_handle, found), None)


def _parts(obj: Any) -> list[Any]:
    return [] if _is_library_code(obj) else neighbours(obj, forward=False)


def _is_library_code(obj: Any) -> bool:
    if type(obj) is FunctionType or issubclass(type(obj), type):
        return is_library(obj.__module__) and not getattr(obj, "__closure__", None)
    return str(type(obj).__module__).startswith("numba.")


def _is_handle(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, _SHARED):
        return True
    if issubclass(cls, _FILES):
        try:  # A worker gets its own position in a file, but not its own content.
            return obj.readable() and obj.fileno() > 2 and (obj.writable() or not obj.seekable())
        except (ValueError, OSError):  # It is closed, or in memory.
            return False
    library = str(cls.__module__).partition(".")[0]
    if library == "sqlite3":
        return cls.__name__ in ("Connection", "Cursor")
    if not is_users(library) or library in _FORKABLE or callable(obj) or issubclass(cls, ModuleType):
        return False
    return _has_hidden_state(obj)


def _has_hidden_state(obj: Any) -> bool:
    """Return whether it is written in C, and its author saw no way to take it to another process."""
    cls = type(obj)
    if any(getattr(cls, name) is not getattr(object, name) for name in _PICKLING):
        return "__reduce_cython__" in str(cls.__reduce__)  # Cython's default, which refuses pointers.
    if hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__"):
        return False
    try:
        object.__reduce_ex__(obj, 2)
    except TypeError:
        return True
    return False
