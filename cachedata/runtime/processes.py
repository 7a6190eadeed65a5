"""Runs a job over a stream of tasks in worker processes, on torch's own worker machinery.

That brings `get_worker_info()`, tensors through shared memory and the watch for dead workers. This module
adds errors that keep their type and cause, and a shutdown that has finished when it returns.
"""

import contextlib
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..errors import CacheError
from . import pickling
from .platform import forks


def can_fork() -> bool:
    """Under another default device, any tensor that a dataset makes needs CUDA, which a fork cannot use."""
    on_host = torch.get_default_device().type == "cpu"
    return forks.IS_SAFE and on_host and not multiprocessing.current_process().daemon


class WorkersLost(CacheError):
    """A worker died, timed out or could not start, so the tasks that it held have no result."""


class Workers:
    """Each `start(tasks)` begins a pass; `receive()` then returns its results one by one.

    `options` are those of torch's DataLoader that concern workers. Tasks are pulled from their iterator
    on the calling thread only.
    """

    def __init__(self, job: Callable[[Any], Any], init: Callable[[int], None] | None, **options: Any) -> None:
        self._feed = _Feed()
        self._generator = torch.Generator()
        self._results: Any = None
        self._feeders: set[threading.Thread] = set()
        self._pid = os.getpid()
        with _no_advice():
            self._loader = DataLoader(
                _Job(job, init),
                batch_size=None,
                sampler=self._feed,
                collate_fn=_unchanged,
                worker_init_fn=_start_worker,
                generator=self._generator,
                **options,
            )

    def start(self, tasks: Iterator[Any], seed: int) -> None:
        self._feed.tasks = tasks
        self._generator.manual_seed(seed)
        # Torch draws the workers' seed on the default device. They inherit this one, and so stay off CUDA.
        on_host = (
            contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        )
        with self._noting_feeders(), _no_advice(), on_host:
            self._results = iter(self._loader)

    def receive(self) -> tuple[int, Any]:
        """A task's number and its result, or its `Failure`. Raises StopIteration after the last."""
        try:
            with self._noting_feeders():
                return next(self._results)
        except (RuntimeError, OSError, EOFError) as error:
            # Those frames hold torch's iterator, and with it the dead workers' descriptors.
            traceback.clear_frames(error.__traceback__)
            raise WorkersLost(str(error).strip()) from error

    def close(self) -> None:
        results, self._results = self._results, None
        if results is None or os.getpid() != self._pid or sys.is_finalizing():
            return
        # Torch has no public call for this, and its __del__ waits as long as any traceback is kept.
        with self._noting_feeders(), contextlib.suppress(RuntimeError):  # One more notice of a dead worker.
            results._shutdown_workers()
        vars(results).update(_workers=[], _index_queues=[], _worker_result_queue=None, _data_queue=None)
        for feeder in self._feeders - {threading.current_thread()}:
            feeder.join(timeout=1)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module may be empty.
            self.close()

    @contextlib.contextmanager
    def _noting_feeders(self) -> Iterator[None]:
        """A queue starts a thread at its first message, and torch leaves it to end in its own time."""
        before = set(threading.enumerate())
        try:
            yield
        finally:
            self._feeders |= {t for t in set(threading.enumerate()) - before if t.name == "QueueFeederThread"}


class Failure(NamedTuple):
    """An error in a form that can cross to the parent process."""

    error: BaseException
    cause: BaseException | None
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """While it is being handled."""
        portable = _portable(error) or CacheError(f"{type(error).__name__}: {error}")
        return cls(portable, _portable(error.__cause__), traceback.format_exc())

    def rebuilt(self) -> BaseException:
        self.error.__cause__ = self.cause
        self.error.add_note(f"In a worker process:\n{self.trace}")
        return self.error


class _Feed:
    tasks: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return enumerate(self.tasks)


class _Job(Dataset[Any]):
    #: Whether this process is a spawned worker.
    came_by_value = False

    def __init__(self, job: Callable[[Any], Any], init: Callable[[int], None] | None) -> None:
        self._job, self.init = job, init

    def __reduce__(self) -> tuple[Any, ...]:
        """For a spawned worker. In one piece, so that both still share what they hold."""
        return _unpacked, (pickling.dumps((self._job, self.init)),)

    def __getitem__(self, numbered: tuple[int, Any]) -> tuple[int, Any]:
        number, task = numbered
        try:
            return number, _Pickled(self._job(task))
        except Exception as error:
            return number, Failure.of(error)


def _unpacked(data: bytes) -> _Job:
    _Job.came_by_value = True
    return _Job(*pickle.loads(data))


class _Pickled:
    """Pickles now: a failure on the queue's own thread would only be printed, and the parent would hang."""

    def __init__(self, value: Any) -> None:
        try:
            self._bytes = bytes(ForkingPickler.dumps(value))
        except (pickle.PicklingError, AttributeError):
            if not _Job.came_by_value:  # Otherwise it may hold a class that did.
                raise
            self._bytes = pickling.dumps(value, between_processes=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


def _start_worker(worker: int) -> None:
    forks.start_worker()
    info: Any = get_worker_info()
    if (init := info.dataset.init) is not None:
        init(worker)


def _portable(error: BaseException | None) -> BaseException | None:
    if error is None:
        return None
    try:
        copy = pickle.loads(pickle.dumps(error))
        # Once Dask is imported, tblib pickles these too. The frames that it makes up for them lead to those
        # of whoever unpickles, which would keep the workers' queues open.
        copy.__traceback__ = copy.__cause__ = copy.__context__ = None
    except Exception:
        return None
    return copy


def _unchanged(result: Any) -> Any:
    return result


@contextlib.contextmanager
def _no_advice() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield
