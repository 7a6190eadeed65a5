"""Tells whether a call that a process-wide hook has seen was made for the dataset. In doubt, it was."""

import asyncio
import logging
import queue
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from .bytecode import sets_globals
from .libraries import is_users
from .objects import MOST_OBJECTS, neighbours, own_dict, reachable, users_functions

#: A thread that holds one of these takes jobs, and anyone may send it one.
_CHANNELS = (queue.Queue, queue.SimpleQueue, asyncio.AbstractEventLoop, socket.socket)
_MUTABLE = (dict, list, set, bytearray, np.ndarray, torch.Tensor, type(threading.Lock()))
_HANDLE = logging.Logger.handle.__code__


class CallFilter:
    """A test for calls that have no part in a sample: those of log handlers, and of unrelated threads.

    A thread is unrelated if it is older than the filter, takes no jobs and shares no state with the dataset.
    """

    def __init__(self) -> None:
        #: The thread that reads the dataset.
        self.reader = threading.get_ident()
        #: For each older thread, whether it is unrelated. None until one of its calls is seen.
        self._unrelated: dict[int | None, bool | None] = {t.native_id: None for t in threading.enumerate()}

    def counts(self) -> bool:
        """Return whether the call that is being made may be the dataset's."""
        if is_logging():
            return False
        if (
            threading.get_ident() == self.reader
            or (thread := threading.get_native_id()) not in self._unrelated
        ):
            return True
        if self._unrelated[thread] is None and (datasets := _datasets_read_by(self.reader)):
            self._unrelated[thread] = False  # This stands if the search fails, or comes back here.
            self._unrelated[thread] = _is_unrelated(threading.current_thread(), datasets)
        return not self._unrelated[thread]


def is_logging() -> bool:
    """Return whether this thread is inside a log handler."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _HANDLE:
        frame = frame.f_back
    return frame is not None


def _datasets_read_by(thread: int) -> list[Any]:
    """Return the variables named `dataset` in this package's frames on a thread's stack."""
    frame, found = sys._current_frames().get(thread), []
    while frame is not None:
        is_ours = str(frame.f_globals.get("__name__")).startswith("cachedata.")
        if is_ours and "dataset" in frame.f_code.co_varnames and "dataset" in frame.f_locals:
            found.append(frame.f_locals["dataset"])
        frame = frame.f_back
    return found


def _is_unrelated(thread: threading.Thread, datasets: list[Any]) -> bool:
    # Nothing says what the main thread runs, or one that C code has started.
    if type(thread) not in (threading.Thread, threading.Timer) and not is_users(type(thread).__module__):
        return False
    try:
        theirs, ours = list(reachable(thread)), list(reachable(datasets))
        return (
            max(len(theirs), len(ours)) < MOST_OBJECTS
            and not any(issubclass(type(obj), _CHANNELS) for obj in theirs)
            and not any(sets_globals(function.__code__) for function in users_functions([thread]))
            and set(_mutable_ids(theirs)).isdisjoint(_mutable_ids(ours))
        )
    except RuntimeError:  # A container changed while it was searched.
        return False


def _mutable_ids(objects: list[Any]) -> Iterator[int]:
    for obj in (each for parent in objects for each in (parent, *neighbours(parent))):
        cls = type(obj)
        if issubclass(cls, type):
            if is_users(obj.__module__):
                yield id(obj)
        elif issubclass(cls, _MUTABLE) or is_users(cls.__module__) or _has_state(obj):
            yield id(obj)


def _has_state(obj: Any) -> bool:
    shared_by_all = FunctionType | type(sys) | logging.Logger
    return not issubclass(type(obj), shared_by_all) and (bool(own_dict(obj)) or hasattr(type(obj), "append"))
