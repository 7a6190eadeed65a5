"""Tells whether a call that a process-wide hook has seen was made for the dataset. In doubt, it was."""

import asyncio
import logging
import queue
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..runtime.log import is_logging
from .bytecode import sets_globals
from .libraries import is_users
from .objects import MOST_OBJECTS, children, neighbours, own_dict, reachable, slots

#: A thread that holds one of these takes jobs, and anyone may send it one.
_CHANNELS = (queue.Queue, queue.SimpleQueue, asyncio.AbstractEventLoop, socket.socket)
_MUTABLE = (dict, list, set, deque, bytearray, np.ndarray, torch.Tensor, type(threading.Lock()))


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
        theirs, ours = (list(reachable(root, forward=False)) for root in (thread, datasets))
        functions = (obj for obj in theirs if type(obj) is FunctionType and is_users(obj.__module__))
        return (
            max(len(theirs), len(ours)) < MOST_OBJECTS
            and not any(issubclass(type(obj), _CHANNELS) for obj in theirs)
            and not any(sets_globals(function.__code__) for function in functions)
            and set(map(id, _state_in(theirs))).isdisjoint(map(id, _state_in(ours)))
        )
    except RuntimeError:  # A container changed while it was searched.
        return False


def _state_in(objects: list[Any]) -> Iterator[Any]:
    """Yield all through which two threads could pass a value."""
    for obj in (each for parent in objects for each in (parent, *neighbours(parent, forward=False))):
        cls = type(obj)
        if cls is FunctionType:
            yield from (cell.holder for cell in children(obj, "cell"))
        elif issubclass(cls, type | ModuleType):
            if is_users(obj.__module__ if issubclass(cls, type) else own_dict(obj).get("__name__")):
                yield obj
        elif (
            issubclass(cls, _MUTABLE)
            or (own_dict(obj) is not None and cls is not logging.Logger)
            or slots(cls)
        ):
            yield obj
