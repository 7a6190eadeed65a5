"""Compiles loops in helper processes, which leave them in the disk cache.

A thread would not do: numba holds the GIL for half of that time. A helper that outlives the program
finishes what it was asked for, so a short run leaves its loops to the next.
"""

import multiprocessing
import os
import pickle
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import psutil

from ...runtime import interpreters, machine
from ...runtime.platform import forks
from ...runtime.platform.signals import ignore_ctrl_c
from ...runtime.progress import say

#: Each imports torch, and takes some hundred megabytes.
_MOST_HELPERS = 4
#: A helper takes no more loops after so many seconds.
_OPEN_SECONDS = 2.0
_PAUSE, _PATIENCE = 0.02, 120.0


class NotCompiled(Exception):
    """The loop is with a helper, and the caller has said that it can do without."""


class _Thread(threading.local):
    can_do_without = False


class _Helper:
    def __init__(self) -> None:
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._popen: Any = subprocess.Popen(interpreters.command(_serve), 0, stdin=subprocess.PIPE, **quiet)
        self._process, self._lock = psutil.Process(self._popen.pid), threading.Lock()
        self.asked = 0
        threading.Thread(target=self._dismiss, name="cachedata-compiler", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not self._popen.stdin.closed

    def is_running(self) -> bool:
        """Unlike `poll`, this works in a forked worker too."""
        return self._process.is_running()

    def send(self, request: Any) -> None:
        with self._lock, suppress(OSError, ValueError):  # Then it ends without that loop.
            self.asked += 1
            self._popen.stdin.write(pickle.dumps(request))

    def _dismiss(self) -> None:
        time.sleep(_OPEN_SECONDS)
        self.send(None)  # A forked worker may keep the pipe open.
        with self._lock, suppress(OSError):
            self._popen.stdin.close()
        self._popen.wait()


_thread = _Thread()
_helpers: list[_Helper] = []
_requests: dict[tuple[Any, Any], _Helper] = {}
forks.register_at_fork(after_in_child=_helpers.clear)


def is_wanted() -> bool:
    """Return whether the choice of kernels is left to us. Whoever names the loops gets only those."""
    return not os.environ.get("CACHEDATA_KERNELS")


def decline() -> None:
    """Have every launch wait for its loops from now on, as checks and timings need."""
    if is_wanted():
        os.environ["CACHEDATA_KERNELS"] = "numba"


def or_else(stand_in: Callable[[int, int], None], loop: Callable[[int, int], None], *span: int) -> None:
    """Run the loop if it is compiled. If not, have a helper compile it, and run its stand-in."""
    try:
        _thread.can_do_without = True
        return loop(*span)
    except NotCompiled:
        pass
    finally:
        _thread.can_do_without = False
    stand_in(*span)


def on_miss(loop: Any, signature: Any, is_saved: Callable[[], bool]) -> None:
    """Raise NotCompiled, or wait for the helper that has the loop. The caller has numba's lock."""
    if not is_wanted():
        return
    if _thread.can_do_without and (loop, signature) not in _requests:
        with suppress(OSError, psutil.Error):
            _request(loop, signature)
    helper = _requests.get((loop, signature))
    if _thread.can_do_without and helper and helper.is_running():
        raise NotCompiled
    deadline = time.monotonic() + _PATIENCE
    while not is_saved():
        _explain_wait()
        if not helper or not helper.is_running() or time.monotonic() > deadline:
            return
        time.sleep(_PAUSE)


def _request(loop: Any, signature: Any) -> None:
    if multiprocessing.current_process().daemon or not interpreters.can_start():  # Not one for each worker.
        return
    _helpers[:] = [helper for helper in _helpers if helper.is_open]
    if len(_helpers) < max(1, min(machine.cores() - 1, _MOST_HELPERS)):
        _helpers.append(_Helper())
    _requests[loop, signature] = helper = min(_helpers, key=lambda helper: helper.asked)
    helper.send((loop.__module__, loop.__name__, signature))


@cache
def _explain_wait() -> None:
    say("compiling kernels for this machine. That takes some seconds, and later runs reuse them")


def _serve() -> None:
    ignore_ctrl_c()
    with open(0, "rb") as pipe, suppress(EOFError):
        while request := pickle.load(pipe):
            module, name, signature = request
            getattr(import_module(module), name).compile(signature)
    os._exit(0)
