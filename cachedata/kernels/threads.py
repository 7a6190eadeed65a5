"""The threads that run kernels.

Not a ThreadPoolExecutor, for two reasons: its futures cost a fifth of a small batch's time, under the GIL,
and a caller who waits for one sleeps instead of helping.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue

_Queue = SimpleQueue["Job | None"]


class Job:
    def __init__(self, work: Callable[[], None], queue: _Queue) -> None:
        self._work = [work]
        self._queue = queue
        self._error: BaseException | None = None
        self._done = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        """Do the work, unless another thread has taken it."""
        try:
            work = self._work.pop()
        except IndexError:
            return
        try:
            work()
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):  # Ctrl-C, on a caller who was helping.
                raise
        finally:
            self._done = True
            self._unfinished.release()

    def wait(self) -> None:
        """Return when the work is done, or raise its error. Meanwhile, do other jobs."""
        self.run()
        with contextlib.suppress(Empty):
            while not self._done:
                if (job := self._queue.get_nowait()) is None:
                    self._queue.put(None)  # That is a thread's notice to end.
                    break
                job.run()
        if not self._done:
            with self._unfinished:
                pass
        if self._error is not None:
            raise self._error


class ThreadPool:
    """Threads that start when there is work, and end at `stop`, when this object dies, or at exit."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._queue: _Queue = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._finalizer = weakref.finalize(self, _dismiss, self._threads, self._queue, os.getpid())

    def submit(self, work: Callable[[], None]) -> Job:
        job = Job(work, self._queue)
        self._queue.put(job)
        if len(self._threads) < self._size:
            # A daemon, or Python would wait for it before running the finalizer that ends it.
            thread = threading.Thread(
                target=_serve, args=(self._queue,), name="cachedata-kernels", daemon=True
            )
            self._threads.append(thread)  # First, so that it gets its notice even after Ctrl-C.
            thread.start()
        return job

    def stop(self) -> None:
        _dismiss(self._threads, self._queue, os.getpid())


def _serve(queue: _Queue) -> None:
    for job in iter(queue.get, None):
        job.run()


def _dismiss(threads: list[threading.Thread], queue: _Queue, pid: int) -> None:
    if pid != os.getpid() or not threads:
        return
    with contextlib.suppress(Empty):
        while True:
            queue.get_nowait()
    for _ in threads:
        queue.put(None)
    for thread in threads:
        # The garbage collector may run on one of them.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join()
    threads.clear()
