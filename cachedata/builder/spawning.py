"""A parallel build on systems that cannot fork.

A new process takes seconds to import torch, and may then find that it does not see the dataset as this one
does. So this process starts on the samples itself, and reads whatever no helper has taken or can read.
"""

import io
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import reduce
from itertools import islice, tee
from queue import SimpleQueue
from types import FunctionType
from typing import Any

import torch

from ..records.layout import Record
from ..runtime import interpreters, machine
from ..runtime.interpreters import Interpreter
from ..runtime.log import ignoring_errors, log_ignored, logger
from ..runtime.platform import forks
from ..runtime.processes import Failure
from ..tracing.batched_steps import BATCH_SIZE, cached_batched_steps
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .build import WorkerPolicy
from .fingerprint.file_tracker import FileTracker
from .fingerprint.recipe import Fingerprint
from .options import Options, Skipped
from .record_reader import PlanViolation, RecordReader, StandIn
from .replica import Replica

#: A shorter build, in seconds, is nearly over when the helpers are ready.
_WORTH_SPAWNING = 8.0
#: The helpers' records all pass through this process, which more than these would swamp.
_MOST_HELPERS = 8
_PART_SECONDS, _MOST_IN_A_PART = 0.05, 256
#: The parts that are asked for ahead of their turn, for each helper.
_AHEAD = 3
#: A helper hangs if a part takes this many seconds, plus a multiple of the slowest probe's time for each.
_PATIENCE, _TIMES_SLOWEST = 20.0, 50

#: In a helper: its reader.
_reader: RecordReader


def is_worth_helpers(seconds: float) -> bool:
    return seconds > _WORTH_SPAWNING


def helper_count(options: Options) -> int:
    """Return how many helpers a long build gets."""
    if forks.IS_SAFE or not interpreters.can_start() or interpreters.is_importing():
        return 0
    if options.num_workers is not None:
        return options.num_workers
    return min(machine.cores(), _MOST_HELPERS) if machine.cores() > 1 else 0


def reader_for(planner: Planner, plan: Plan, workers: int, options: Options, encodes: bool) -> RecordReader:
    """Return the reader for a build's pass over the dataset. `workers` are those that can be forked."""
    arguments = planner.sites, planner.monitor, plan, workers, options.skip
    is_long = is_worth_helpers(planner.seconds_per_record * len(planner.sites.dataset))
    if is_long and (helpers := helper_count(options)) and WorkerPolicy.of(planner).portable:
        with ignoring_errors("preparing the dataset for helper processes"):
            replica = Replica.of(planner, Fingerprint(planner.sites), plan, options.short_side)
            size = max(1, min(int(_PART_SECONDS / planner.seconds_per_record), _MOST_IN_A_PART))
            size = BATCH_SIZE if cached_batched_steps(plan) else size
            return _SpawningReader(replica, helpers, size, *arguments, encodes=encodes)
    return RecordReader(*arguments, encodes=encodes)


class _SpawningReader(RecordReader):
    def __init__(self, replica: Replica, helpers: int, size: int, *arguments: Any, encodes: bool) -> None:
        """`size` is that of the parts in which helpers read a span."""
        super().__init__(*arguments, encodes=encodes)  # type: ignore[misc]
        self._setup = pickle.dumps((replica, self._skip, encodes))
        self._count, self._size = helpers, size

    def run(
        self, job: Callable[[Any], Any], tasks: Iterable[Any], span_of: Callable[[Any], range] | None = None
    ) -> Generator[Any, None, None]:
        tasks, ahead = tee(tasks)
        parts = (part for span in (map(span_of, ahead) if span_of else ahead) for part in self._parts(span))
        patience = _PATIENCE + _TIMES_SLOWEST * self._size * self._sites.slowest
        self._helpers = Helpers(self._count, (_prepare, self._setup), _read, parts, patience)
        with closing(self._helpers):
            yield from super().run(job, tasks)

    def _parts(self, span: range) -> Iterator[range]:
        return (span[start : start + self._size] for start in range(0, len(span), self._size))

    def tracked(
        self, span: range, tracker: FileTracker, each_read: bool
    ) -> Generator[Record | Skipped, None, None]:
        for part in self._parts(span):
            answer = self._helpers.take(part)
            if isinstance(answer, PlanViolation):
                raise answer
            if answer is None:
                yield from super().tracked(part, tracker, each_read)
            else:
                records, (stamps, written) = answer
                tracker.merge(stamps, written)
                yield from records


class Helpers:
    """Processes that call `function` for the tasks that come next. Each first makes the call `setup`.

    Both functions return an `answer`. A helper whose `setup` gives anything but None takes no task.
    """

    def __init__(
        self,
        count: int,
        setup: tuple[Any, ...],
        function: Callable[[Any], bytes],
        tasks: Iterator[range],
        patience: float,
    ) -> None:
        self._function, self._tasks, self._patience, self._most = function, tasks, patience, _AHEAD * count
        self._asked: dict[range, Future[bytes | None]] = {}
        self._queue: SimpleQueue[tuple[range, Future[bytes | None]] | None] = SimpleQueue()
        self._helpers: list[tuple[Interpreter, threading.Thread]] = []
        with ignoring_errors("starting helper processes"):
            for _ in range(count):
                arguments = (helper := Interpreter()), setup
                thread = threading.Thread(None, self._serve, "cachedata-helper", arguments, daemon=True)
                self._helpers.append((helper, thread))
                thread.start()

    def take(self, task: range) -> Any:
        """Return a task's result, or None if the caller has to do it."""
        for later in islice(self._tasks, self._most - len(self._asked)) if self._helpers else ():
            self._asked[later] = Future()
            self._queue.put((later, self._asked[later]))
        if (future := self._asked.pop(task, None)) is None or future.cancel():
            return None
        try:
            data = future.result(self._patience)
            return data and _Unpickler(io.BytesIO(data)).load()
        except Exception:
            log_ignored("taking a helper's answer")
            self.close()
            return None

    def _serve(self, helper: Interpreter, setup: tuple[Any, ...]) -> None:
        future = None
        try:
            if (refusal := pickle.loads(helper.call(*setup))) is not None:
                logger.debug("A helper takes no part in the build: %s", refusal)
                helper.kill()
                return
            for task, future in iter(self._queue.get, None):
                if future.set_running_or_notify_cancel():
                    future.set_result(helper.call(self._function, task))
        except (EOFError, OSError):
            if future is not None and future.running():
                future.set_result(None)

    def close(self) -> None:
        helpers, self._helpers, self._asked = self._helpers, [], {}
        for helper, _ in helpers:
            self._queue.put(None)
            helper.kill()
        for helper, thread in helpers:
            with suppress(RuntimeError):  # It could not be started.
                thread.join()
            helper.close()


def answer(action: Callable[[], Any], on_error: Callable[[Exception], Any] = lambda error: None) -> bytes:
    """In a helper: return the pickled result of `action`."""
    with io.BytesIO() as file:
        try:
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(action())
        except Exception as error:
            return pickle.dumps(on_error(error))
        return file.getvalue()


class _Pickler(pickle.Pickler):
    """The script's classes came here by value, and go back by their names."""

    def persistent_id(self, value: Any) -> str | None:
        is_code = type(value) is FunctionType or issubclass(type(value), type)
        return value.__qualname__ if is_code and value.__module__ == "__main__" else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return reduce(getattr, name.split("."), sys.modules["__main__"])


def _prepare(setup: bytes) -> bytes:
    def prepare() -> None:
        global _reader
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")  # The program's own filters are not known here.
        replica, skip, encodes = pickle.loads(setup)
        replica.enter()
        planner, _, plan = replica.planned()
        _reader = RecordReader(planner.sites, planner.monitor, plan, 1, skip, encodes=encodes)

    return answer(prepare, repr)


def _read(part: range) -> bytes:
    def read() -> Any:
        tracker = FileTracker(absolute=False)
        records = list(_reader.tracked(part, tracker, each_read=True))
        is_whole = all(isinstance(record, Record) for record in records)  # What fails here may work there.
        return (records, (tracker.stamps(), tracker.written)) if is_whole else None

    def violation(error: Exception) -> Any:
        """Return what the driver might not meet again by reading the same samples."""
        is_proof = isinstance(error, PlanViolation) and error.error is None and not isinstance(error, StandIn)
        return Failure.of(error).error if is_proof else None

    return answer(read, violation)
