"""Reads spans of samples, here or in workers, and keeps watching for what the probes missed."""

import mmap
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ..errors import CacheError
from ..introspect.naming import file_of, sample_error
from ..introspect.randomness import RNGMonitor, TorchDraws, counted_by, may_hide_torch_draws
from ..introspect.values import digest
from ..records.encode import Unstorable
from ..records.layout import Record
from ..runtime import rng
from ..runtime.log import ignoring_errors
from ..runtime.platform.forks import end_with_parent
from ..runtime.processes import Failure, Workers, WorkersLost
from ..tracing.capture import Capture, CutFails
from ..tracing.downscale import Unscalable
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from ..tracing.sites import FileWatcher, Sites
from .options import Skipped

_LONGEST_ERROR = 200
_SPAN_SECONDS = 0.05


class PlanViolation(Exception):
    """A sample did something that no probe did. `index` is None if it would not do it again."""

    def __init__(self, index: int | None, cause: str, error: CacheError | None = None) -> None:
        super().__init__(index, cause, error)
        self.index, self.cause, self.error = index, cause, error


def spans_for(planner: Planner, workers: int) -> Iterator[range]:
    """Divide the samples into spans that keep the workers busy to the end."""
    count = len(planner.sites.dataset)
    size = max(1, min(int(_SPAN_SECONDS / planner.seconds_per_record), count // (8 * max(workers, 1))))
    return (range(start, min(start + size, count)) for start in range(0, count, size))


class RecordReader:
    """One pass over the dataset. With no `workers`, it runs in this process."""

    def __init__(self, sites: Sites, monitor: RNGMonitor, plan: Plan, workers: int, skip: bool) -> None:
        self.dataset, self._sites, self._monitor = sites.dataset, sites, monitor
        self._workers, self._skip = workers, skip
        self._capture = Capture(sites, plan, monitor, careful=not workers)
        hiding = may_hide_torch_draws([sites.dataset, *sites.transforms])
        self._torch = TorchDraws() if hiding and not plan.freezes_randomness else None
        self._over = mmap.mmap(-1, 1)  # Shared with the workers, who then drop what they are doing.

    def run(self, job: Callable[[Any], Any], tasks: Iterable[Any]) -> Generator[Any, None, None]:
        """Yield the job's result for each task, in any order."""
        self._sites.release()
        if not self._workers:
            with self._monitor.fork_rng(0):
                yield from map(job, tasks)
            return
        options = {"num_workers": self._workers, "multiprocessing_context": "fork", "in_order": False}
        with closing(Workers(job, partial(end_with_parent, os.getpid()), **options)) as workers:
            try:
                workers.start(iter(tasks), seed=0)
                for _, result in iter(workers.receive, None):
                    if isinstance(result, Failure):
                        raise result.to_exception()
                    yield result
            except WorkersLost as error:
                raise CacheError(
                    f"A worker was lost while building the cache: {error}\n"
                    "It crashed or ran out of memory. Pass num_workers=0 to build here, and see why."
                ) from error
            finally:
                self._over[0] = 1

    def check(self) -> None:
        if self._over[0]:
            raise CacheError("The build was given up.")

    def records(self, span: Sequence[int], files: FileWatcher | None) -> Iterator[Record | Skipped]:
        """Yield the span's records. Exhaust it: PlanViolation may come after the last one."""
        self._files = files
        with counted_by(self._monitor):
            before = self._monitor.snapshot()
            for index in span:
                self.check()
                yield self._record_checked(index, self._torch) if self._torch else self._record(index)
            if self._monitor.snapshot() != before:
                raise PlanViolation(self._first_to_draw(span), "it drew random numbers during the build")

    def _record_checked(self, index: int, draws: TorchDraws) -> Record | Skipped:
        """Read a sample. If it draws from torch, it must draw the same under another seed."""
        with draws:
            record = self._record(index)
            if states := draws.take():
                with rng.fork_rng(index + 1):
                    self._record(index)
                if draws.take() != states:
                    raise PlanViolation(index, "it drew random numbers during the build")
        return record

    def _record(self, index: int) -> Record | Skipped:
        try:
            # A cache that others will reuse must not depend on settings that its fingerprint lacks.
            return self._capture.record(index, self._files, strict=self._files is not None)
        except CutFails as failure:
            raise PlanViolation(index, str(failure)) from None
        except Unscalable as error:
            raise PlanViolation(None, str(error), error) from error
        except Exception as error:
            if self._skip and not isinstance(error, MemoryError | Unstorable) and not self._loads(index):
                text = " ".join(f"{type(error).__name__}: {error}".split())
                return Skipped(index, file_of(self.dataset, index), text[:_LONGEST_ERROR])
            step = self._capture.blame(error)
            named = sample_error(self.dataset, index, step, error, skippable=not self._skip)
            raise PlanViolation(index, str(error), named) from error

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
