"""Worker processes that run a job over a stream of tasks, on torch's own worker machinery.

That brings `get_worker_info()`, tensors through shared memory and the watch for dead workers. This module
adds errors that keep their type and cause, and a shutdown that has finished when it returns.
"""

import multiprocessing
import os
import pickle
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from io import BytesIO, FileIO
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..errors import CacheError
from . import pickling
from .log import ignoring_errors
from .platform import forks
from .platform.descriptors import sendable
from .platform.files import anonymous_file, read_at, write_at

GUARD_MAIN = 'Workers that are spawned import the script. Put its work under `if __name__ == "__main__":`.'


def can_fork() -> bool:
    # Under another default device, any tensor that a dataset makes needs CUDA, which a fork cannot use.
    on_host = torch.get_default_device().type == "cpu"
    return forks.IS_SAFE and on_host and not multiprocessing.current_process().daemon


def is_bootstrapping() -> bool:
    """Return whether this is a spawned process that is still importing its parent's script."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


class WorkersLost(CacheError):
    """A worker died, timed out or could not start, so the tasks that it held have no result."""


class TimedOut(WorkersLost):
    """No result came within the `timeout`. One may come yet."""


class Workers:
    """A pool of processes. Each `start(tasks)` begins a pass; `receive()` then returns its results in turn.

    `options` are those of PyTorch's DataLoader that concern workers. Tasks are pulled from their iterator
    on the calling thread only.
    """

    def __init__(self, job: Callable[[Any], Any], init: Callable[[int], None] | None, **options: Any) -> None:
        self._sampler = _TaskSampler()
        self._generator = torch.Generator()
        self._results: Any = None  # Torch's iterator, whose class is private.
        self._has_received = False
        self._feeders: set[threading.Thread] = set()
        self._pid, self._job = os.getpid(), _Job(job, init)
        with _no_worker_count_warning():
            self._loader = DataLoader(
                self._job,
                batch_size=None,
                sampler=self._sampler,
                collate_fn=_unchanged,
                worker_init_fn=_start_worker,
                generator=self._generator,
                **options,
            )

    def start(self, tasks: Iterator[Any], seed: int) -> None:
        self._sampler.tasks = tasks
        self._generator.manual_seed(seed)
        # Torch draws the workers' seed on the default device. They inherit this one, and so stay off CUDA.
        on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        try:
            with self._tracking_feeders(), _no_worker_count_warning(), on_host:
                self._results = iter(self._loader)
        finally:
            while self._job.files:
                self._job.files.pop().close()

    def receive(self) -> tuple[int, Any]:
        """Return a task's number with its result or its `Failure`. Raise StopIteration after the last."""
        try:
            with self._tracking_feeders():
                result, self._has_received = next(self._results), True
                return result
        except (RuntimeError, OSError, EOFError) as error:
            # Those frames hold torch's iterator, and with it the dead workers' descriptors.
            traceback.clear_frames(error.__traceback__)
            lost = TimedOut if str(error).startswith("DataLoader timed out") else WorkersLost
            context = self._loader.multiprocessing_context or multiprocessing
            is_starting = (
                lost is WorkersLost and not self._has_received and context.get_start_method() != "fork"
            )
            raise lost(*str(error).strip().splitlines(), *[GUARD_MAIN] * is_starting) from error

    def terminate(self) -> None:
        """End workers that hang. `close` would wait for each in turn."""
        for process in self._results._workers:
            process.terminate()

    def close(self) -> None:
        results, self._results = self._results, None
        if results is None or os.getpid() != self._pid or sys.is_finalizing():
            return
        # Torch has no public call for this, and its __del__ waits as long as any traceback is kept.
        with self._tracking_feeders(), suppress(RuntimeError):  # One more notice of a dead worker.
            results._shutdown_workers()
        vars(results).update(_workers=[], _index_queues=[], _worker_result_queue=None, _data_queue=None)
        for feeder in self._feeders - {threading.current_thread()}:
            feeder.join(timeout=1)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module may be empty.
            self.close()

    @contextmanager
    def _tracking_feeders(self) -> Iterator[None]:
        """Note the threads that queues start at their first message, since torch does not join them."""
        before = set(threading.enumerate())
        try:
            yield
        finally:
            self._feeders |= {t for t in set(threading.enumerate()) - before if t.name == "QueueFeederThread"}


class Failure(NamedTuple):
    """An exception, with its cause and traceback, that can be sent to the parent process."""

    error: BaseException
    cause: BaseException | None
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Capture the exception that is being handled."""
        copy = _picklable_copy(error) or CacheError(f"{type(error).__name__}: {error}")
        return cls(copy, _picklable_copy(error.__cause__), traceback.format_exc())

    def to_exception(self) -> BaseException:
        self.error.__cause__ = self.cause
        self.error.add_note(f"In a worker process:\n{self.trace}")
        return self.error


class _TaskSampler:
    tasks: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return enumerate(self.tasks)


class _Job(Dataset[Any]):
    in_spawned_worker = False

    def __init__(self, job: Callable[[Any], Any], init: Callable[[int], None] | None) -> None:
        self._job, self.init = job, init
        #: They stay open until the workers have been started.
        self.files: list[FileIO] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the job and `init` together for a spawned worker, so that they share what they hold."""
        # Not through the pipe: the parent would wait there for each worker to import torch, and for ever
        # for one that fails before it reads, as in a script without a `__main__` guard.
        self.files.append(file := anonymous_file("cachedata-job"))
        write_at(file.fileno(), data := pickling.dumps((self._job, self.init)), 0)
        return _load_job, (sendable(file.fileno()), len(data))

    def __getitem__(self, numbered: tuple[int, Any]) -> tuple[int, Any]:
        number, task = numbered
        try:
            return number, Pickled(self._job(task))
        except Exception as error:
            return number, Failure.of(error)


def _load_job(descriptor: Any, size: int) -> _Job:
    _Job.in_spawned_worker = True
    with FileIO(descriptor.detach()) as file:
        return _Job(*pickle.loads(read_at(file.fileno(), size)))


class Pickled:
    """A result pickled at once. An error on the queue's thread is only printed, and the parent would hang."""

    #: For results alone, in place of the reducers that multiprocessing has.
    reducers: ClassVar[dict[type, Any]] = {}

    def __init__(self, value: Any) -> None:
        pickler = ForkingPickler(file := BytesIO())
        pickler.dispatch_table.update(self.reducers)  # type: ignore[attr-defined]
        try:
            pickler.dump(value)
            self._bytes = file.getvalue()
        except (pickle.PicklingError, AttributeError):
            if not _Job.in_spawned_worker:  # There it may hold a class that was pickled by value.
                raise
            self._bytes = pickling.dumps(value, pickler.dispatch_table)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


def _start_worker(worker: int) -> None:
    forks.start_worker()
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, _Job)
    if info.dataset.init is not None:
        info.dataset.init(worker)


def _picklable_copy(error: BaseException | None) -> BaseException | None:
    if error is None:
        return None
    with ignoring_errors("pickling a worker's exception"):
        copy = pickle.loads(pickle.dumps(error))
        # Once Dask is imported, tblib pickles these too. The frames that it makes up for them lead to those
        # of whoever unpickles, which would keep the workers' queues open.
        copy.__traceback__ = copy.__cause__ = copy.__context__ = None
        return copy
    return None


def _unchanged(result: Any) -> Any:
    return result


@contextmanager
def _no_worker_count_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield
