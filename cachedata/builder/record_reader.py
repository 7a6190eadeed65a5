"""Reads spans of samples, here or in workers, and keeps watching for what the probes missed."""

import mmap
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import Any

from ..errors import CacheError
from ..introspect.naming import file_of, name_sample, sample_error
from ..introspect.randomness import RNGMonitor, TorchDraws, counted_by, may_hide_torch_draws
from ..introspect.swallowed import Caught, ErrorTrace, may_swallow
from ..introspect.values import digest
from ..jpeg import codec
from ..records.approximate import ApproximateRecord
from ..records.encode import Unstorable
from ..records.layout import Record
from ..runtime.log import ignoring_errors
from ..runtime.platform.forks import end_with_parent, stop_sharing
from ..runtime.processes import Failure, TimedOut, Workers, WorkersLost
from ..tracing.batched_steps import BATCH_SIZE, BatchedCalls, Waiting, cached_batched_steps
from ..tracing.capture import Capture, CutFails
from ..tracing.downscale import Unscalable
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from ..tracing.shortfalls import cannot_store
from ..tracing.sites import FileWatcher, Sites
from ..tracing.trust import runs_only_trusted_code
from .fingerprint.file_tracker import FileTracker
from .jpeg_watch import JpegWatch
from .options import Skipped
from .probing import to_recheck

_LONGEST_ERROR = 200
_SPAN_SECONDS = 0.05
#: Workers hang if no read ends for this many seconds, plus a multiple of the slowest probe's time.
_PATIENCE, _TIMES_SLOWEST = 20.0, 50
_LOOKS = 4
#: The seconds to wait before each new try of a sample for which the dataset caught an error.
_PAUSES = 0.0, 0.02, 0.2
#: An error that has stayed for this many samples is how the code works, as with a look-up that may miss.
_ROUTINE = 64
_Read = Callable[[int], Record | Skipped]
DREW = "it drew random numbers during the build"


class PlanViolation(Exception):
    """A sample did something that no probe did. `index` is None if it would not do it again."""

    def __init__(self, index: int | None, cause: str, error: CacheError | None = None) -> None:
        super().__init__(index, cause, error)
        self.index, self.cause, self.error = index, cause, error


class Unrepeatable(PlanViolation):
    """Two reads of a sample differ."""


class Unstored(PlanViolation):
    """A sample holds what no record can."""


class StandIn(PlanViolation):
    """The dataset keeps catching an error that may pass, so what it gives for now must not be stored."""


class NeedsThisProcess(PlanViolation):
    """Workers lack what a fork does not bring along, such as a thread or a connection."""


def spans_for(planner: Planner, workers: int) -> Iterator[range]:
    """Divide the samples into spans that keep the workers busy to the end."""
    count = len(planner.sites.dataset)
    size = max(1, min(int(_SPAN_SECONDS / planner.seconds_per_record), count // (8 * max(workers, 1))))
    size = max(size, BATCH_SIZE) if cached_batched_steps(planner.plan()) else size
    return (range(start, min(start + size, count)) for start in range(0, count, size))


class RecordReader:
    """One pass over the dataset. With no `workers`, it runs in this process."""

    def __init__(
        self,
        sites: Sites,
        monitor: RNGMonitor,
        plan: Plan,
        workers: int,
        skip: bool,
        rechecked: Collection[int] | None = None,
        encodes: bool = False,
    ) -> None:
        """`rechecked` are read twice; by default, a share of all. If it is empty, nothing will be stored.

        With `encodes`, the images that came straight from JPEG files are encoded.
        """
        #: By index, for the latest read of each sample that has yet to be encoded.
        self._jpegs: dict[int, JpegWatch] | None = {} if encodes else None
        self.dataset, self._sites, self._monitor = sites.dataset, sites, monitor
        self._workers, self._skip, self._plan = workers, skip, plan
        is_careful = not workers or bool(cached_batched_steps(plan))  # Those make it read each sample twice.
        self._capture = Capture(sites, plan, monitor, careful=is_careful)
        self._careful = Capture(sites, plan, monitor, careful=True) if workers else self._capture
        is_guarded = (rechecked is None or bool(rechecked)) and not runs_only_trusted_code(sites, plan)
        self._rechecked: set[int] = set()
        if is_guarded and not plan.freezes_randomness:
            self._rechecked = set(rechecked or to_recheck(len(sites.dataset)))
        catches = is_guarded and may_swallow(sites.parts)
        self._errors = ErrorTrace() if catches else None
        self._lasting: Counter[Caught] = Counter()
        #: For each worker, how often it has begun or ended a read.
        self._beats = memoryview(mmap.mmap(-1, 8 * max(workers, 1))).cast("q")
        self._worker = 0
        hiding = may_hide_torch_draws([sites.dataset, *sites.transforms])
        self._torch = TorchDraws() if hiding and not plan.freezes_randomness else None
        self._over = mmap.mmap(-1, 1)  # Shared with the workers, who then drop what they are doing.

    def run(
        self, job: Callable[[Any], Any], tasks: Iterable[Any], span_of: Callable[[Any], range] | None = None
    ) -> Generator[Any, None, None]:
        """Yield the job's result for each task, in any order. A task is a span, or has a `span_of`."""
        self._sites.release()
        if not self._workers:
            with self._monitor.fork_rng(0):
                yield from map(job, tasks)
            return
        if self._jpegs is not None:
            codec.load_loops()
        options = {"num_workers": self._workers, "multiprocessing_context": "fork", "in_order": False}
        timeout = (_PATIENCE + _TIMES_SLOWEST * self._sites.slowest) / _LOOKS
        start = partial(self._start_worker, os.getpid())
        with closing(Workers(job, start, timeout=timeout, **options)) as workers:
            try:
                workers.start(iter(tasks), seed=0)
                for _, result in iter(partial(self._receive, workers), None):
                    if isinstance(result, Failure):
                        raise result.to_exception()
                    yield result
            except WorkersLost as error:
                raise CacheError(
                    f"A worker was lost while building the cache: {error}",
                    "It crashed or ran out of memory. Pass num_workers=0 to build here, and see why.",
                ) from error
            finally:
                self._over[0] = 1

    def _start_worker(self, parent: int, worker: int) -> None:
        end_with_parent(parent, worker)
        stop_sharing()
        self._worker = worker

    def _receive(self, workers: Workers) -> tuple[int, Any]:
        beats, unchanged = self._beats.tolist(), 0
        while unchanged < _LOOKS:
            try:
                return workers.receive()
            except TimedOut:
                before, beats = beats, self._beats.tolist()
                unchanged = unchanged + 1 if beats == before and any(beat % 2 for beat in beats) else 0
        workers.terminate()
        raise NeedsThisProcess(None, "its workers hang")

    def check(self) -> None:
        if self._over[0]:
            raise CacheError("The build was given up.")

    def tracked(
        self, span: range, tracker: FileTracker, each_read: bool
    ) -> Generator[Record | Skipped, None, None]:
        """Yield the span's `records`. Without `each_read` the tracker listens throughout, which is faster."""
        with nullcontext() if each_read else tracker:
            yield from self.records(span, tracker if each_read else None)

    def records(self, span: Sequence[int], files: FileWatcher | None) -> Iterator[Record | Skipped]:
        """Yield the span's records. Exhaust it: PlanViolation may come after the last one."""
        self._files = files
        firsts = {}
        with counted_by(self._monitor):
            before = self._monitor.snapshot()
            read = partial(self._record_checked, draws=self._torch) if self._torch else self._record
            for index, record in self._each(span, read):
                if index in self._rechecked and isinstance(record, Record):
                    firsts[index] = _summary(record)
                watch = self._jpegs.pop(index, None) if self._jpegs else None
                yield watch.encoded(record) if watch and isinstance(record, Record) else record
            if self._monitor.snapshot() != before:
                raise PlanViolation(self._first_to_draw(span), DREW)
            # In this process, where a generator has moved on. Any other may start from the same state.
            for index, record in self._each(list(firsts), self._record):
                if _summary(record) != firsts[index]:
                    raise _unrepeatable(index)
        if self._jpegs:
            self._jpegs.clear()

    def _each(self, indices: Sequence[int], read: _Read) -> Iterator[tuple[int, Record | Skipped]]:
        if cached_batched_steps(self._plan):
            for start in range(0, len(indices), BATCH_SIZE):
                yield from self._together(indices[start : start + BATCH_SIZE], read)
            return
        for index in indices:
            self.check()
            yield index, read(index)

    def _together(self, indices: Sequence[int], read: _Read) -> list[tuple[int, Record | Skipped]]:
        """Read samples until none waits for a batched step."""
        done: dict[int, Record | Skipped] = {}
        batch = BatchedCalls(self._plan, self._monitor)
        with self._capture.batching(batch), self._careful.batching(batch):
            while left := [index for index in indices if index not in done]:
                for index in left:
                    self.check()
                    with suppress(Waiting):
                        done[index] = read(index)
                with self._files or nullcontext():
                    batch.run()
        if batch.unrepeatable is not None and not self._plan.freezes_randomness:
            raise _unrepeatable(batch.unrepeatable)
        return [(index, done[index]) for index in indices]

    def _record_checked(self, index: int, draws: TorchDraws) -> Record | Skipped:
        """Read a sample. If it draws from torch, it must draw the same under another seed."""
        with draws:
            record = self._record(index)
            if states := draws.take():
                with self._monitor.fork_globals(index + 1):
                    self._record(index)
                if draws.take() != states:
                    raise PlanViolation(index, DREW)
        return record

    def _record(self, index: int) -> Record | Skipped:
        if self._errors is None:
            return self._read(index, self._careful if index in self._rechecked else self._capture)
        return self._read_past_errors(index, self._errors)

    def _read_past_errors(self, index: int, errors: ErrorTrace) -> Record | Skipped:
        """Read a sample, and again while the dataset catches errors, unless they lie in the data."""
        earlier: set[Caught] = set()
        for pause in (*_PAUSES, None):
            with errors:
                record = self._read(index, self._careful)
            caught = {error for error in errors.caught if self._lasting[error] < _ROUTINE}
            if not caught or isinstance(record, Skipped):
                return record
            if passing := sorted(error for error in caught if error.may_pass):
                self._sites.release()  # It may remember the failure, or hold a handle that has gone bad.
                time.sleep(pause or 0)
            elif caught == earlier:
                break
            earlier = caught
        if passing:
            sample, error = name_sample(self.dataset, index), passing[0]
            raise StandIn(index, f"for {sample} it catches {error.kind} ({error.place}), which may pass")
        self._lasting.update(caught)
        return record

    def _read(self, index: int, capture: Capture) -> Record | Skipped:
        self._beats[self._worker] += 1
        watch = None if self._jpegs is None else self._jpegs.setdefault(index, JpegWatch())
        try:
            # A cache that others will reuse must not depend on settings that its fingerprint lacks.
            with watch or nullcontext():
                return capture.record(index, self._files, strict=self._files is not None)
        except CutFails as failure:
            raise PlanViolation(index, str(failure)) from None
        except Unstorable as error:
            raise Unstored(index, cannot_store(error, name_sample(self.dataset, index))) from None
        except Unscalable as error:
            raise PlanViolation(None, str(error), error) from error
        except Exception as error:
            if self._skip and not isinstance(error, MemoryError) and not self._loads(index):
                text = " ".join(f"{type(error).__name__}: {error}".split())
                return Skipped(index, file_of(self.dataset, index), text[:_LONGEST_ERROR])
            step = capture.blame(error)
            named = sample_error(self.dataset, index, step, error, skippable=not self._skip)
            raise PlanViolation(index, str(error), named) from error
        finally:
            self._beats[self._worker] += 1

    def _loads(self, index: int) -> bool:
        """Return whether a failed sample loads without proxies. Then it was they, or bad luck."""
        with self._monitor.fork_rng(index), ignoring_errors("reading a failed sample without proxies"):
            digest(self._sites.read(index, None))
            return True
        return False

    def _first_to_draw(self, span: Sequence[int]) -> int | None:
        for index in span:
            before = self._monitor.snapshot()
            self._record(index)
            if self._monitor.snapshot() != before:
                return index
        return None


def _unrepeatable(index: int) -> Unrepeatable:
    return Unrepeatable(index, f"sample {index} differs from one read to the next")


def _summary(record: Record | Skipped) -> tuple[Any, Any] | None:
    if isinstance(record, ApproximateRecord):
        return record
    return (record.schema, zlib.crc32(record.data)) if isinstance(record, Record) else None
