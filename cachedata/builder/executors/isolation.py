"""Runs an executor's tasks in forked children of its workers.

A build watches the global generators, the open files and `os.urandom`. In a worker with other threads, such
as a thread pool or any of Dask's, it would see what those do, and they would feel what it does.
"""

import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch

from ...errors import CacheError
from ...runtime import rng
from ...runtime.platform import forks
from ...runtime.processes import Failure

#: A child that has had no task for this many seconds is ended.
_IDLE_SECONDS = 5.0
Job = Callable[[Any], Any]


class Crashed(CacheError):
    """A child ended without an answer."""


class _Child:
    def __init__(self, key: str, prepare: Callable[[], Job]) -> None:
        self.key = key
        self.timer: threading.Timer | None = None
        self._pipe, theirs = Pipe()
        self.pid = forks.fork()
        if not self.pid:
            _serve(theirs, prepare)
        theirs.close()

    def ask(self, task: Any) -> bytes:
        try:
            self._pipe.send(task)
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise Crashed("the process that read the samples crashed, or ran out of memory") from None

    def end(self) -> None:
        with suppress(OSError):
            forks.kill(self.pid, wait=True)
        self._pipe.close()


class _Children:
    def __init__(self) -> None:
        #: Held during a fork too, so that no child inherits another's end of a pipe.
        self.lock = threading.Lock()
        self.idle: list[_Child] = []
        self.busy: list[_Child] = []


_children = _Children()
forks.register_at_fork(after_in_child=_children.__init__)  # type: ignore[misc]


def isolated(key: str, prepare: Callable[[], Job], task: Any) -> bytes:
    """Return the pickled result of `prepare()(task)`, or its Failure. A child prepares once for a `key`."""
    with _children.lock:
        if not forks.IS_SAFE:  # Then the tasks take turns.
            with rng.fork_rng():
                return _answer(lambda: prepare()(task))
        if child := next((child for child in _children.idle if child.key == key), None):
            _take(child)
        _children.busy.append(child := child or _Child(key, prepare))
    answer = None
    try:
        answer = child.ask(task)
    except Crashed as error:
        return pickle.dumps(Failure(error, None, ""))
    finally:
        with _children.lock:
            wanted = child in _children.busy and answer is not None
            _children.busy = [other for other in _children.busy if other is not child]
            if wanted:
                _keep(child)
            else:
                child.end()
    return answer


def dismiss(key: str) -> None:
    """End this process's children for `key`, whether they are busy or idle."""
    with _children.lock:
        for child in [child for child in _children.idle if child.key == key]:
            _take(child)
            child.end()
        for child in [child for child in _children.busy if child.key == key]:
            _children.busy.remove(child)
            forks.kill(child.pid, wait=False)  # The thread that waits for it does the rest.


def _keep(child: _Child) -> None:
    def expire() -> None:
        with _children.lock:
            if child.timer is timer:
                _take(child)
                child.end()

    child.timer = timer = threading.Timer(_IDLE_SECONDS, expire)
    timer.daemon = True
    timer.start()
    _children.idle.append(child)


def _take(child: _Child) -> None:
    _children.idle.remove(child)
    if child.timer:
        child.timer.cancel()
    child.timer = None


def _serve(pipe: Connection, prepare: Callable[[], Job]) -> NoReturn:
    job: Job | None = None

    def run() -> Any:
        nonlocal job
        job = job or prepare()
        return job(task)

    try:
        torch.set_num_threads(1)  # As in a local build's workers.
        while True:
            task = pipe.recv()
            pipe.send_bytes(_answer(run))
    finally:
        os._exit(1)


def _answer(action: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps(action())
    except Exception as error:
        return pickle.dumps(Failure.of(error))


def unpacked(answer: bytes) -> Any:
    """Return the result in an answer, or raise its error."""
    result = pickle.loads(answer)
    if isinstance(result, Failure):
        raise result.to_exception()
    return result
