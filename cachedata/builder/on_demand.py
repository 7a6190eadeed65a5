"""Makes the records that a budget left out, in each epoch, and watches them as the build would have."""

import threading
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np

from ..batching.partial import ComputedRecords, PartialStore
from ..introspect.naming import name_sample
from ..introspect.randomness import RNGMonitor
from ..records.layout import Record
from ..runtime.platform import forks
from ..tracing.downscale import Unscalable
from ..tracing.planner import Planner
from ..tracing.sites import Sites
from .build import WorkerPolicy, calls_of, probed_calls
from .options import BuildResult, Options
from .record_reader import PlanViolation, RecordReader

#: Each has batches in flight, which no budget counts.
_MOST_WORKERS = 16


class _Process:
    """The state that all OnDemandRecords in a process share."""

    #: A capture has state, and borrows the global generators.
    lock = threading.RLock()
    #: Those that have a working copy of their dataset, and are not reading it.
    idle: ClassVar["WeakSet[OnDemandRecords]"] = WeakSet()
    forked = False

    @classmethod
    def after_fork(cls) -> None:
        cls.lock, cls.forked = threading.RLock(), True


forks.register_at_fork(after_in_child=_Process.after_fork)


def release_idle() -> None:
    """Close what the working copies have opened: lmdb, for one, refuses to open a file twice."""
    with _Process.lock:
        _Process.forked = False
        while _Process.idle:
            _Process.idle.pop().release()


def partial_store(planner: Planner, built: BuildResult, options: Options) -> PartialStore:
    assert built.end is not None
    count = built.end - sum(entry.index < built.end for entry in built.skipped)
    expected = (record.schema for record in planner.records.values())
    return PartialStore(built.store, count, OnDemandRecords(planner, built, options.num_workers), expected)


class OnDemandRecords:
    """The maker of records beyond a budget. It leaves the dataset and every generator as they were."""

    def __init__(self, planner: Planner, built: BuildResult, num_workers: int | None) -> None:
        self.sites, self.monitor = planner.sites, planner.monitor
        self._plan, self._stored = built.plan, built.store
        self._policy, self._asked = WorkerPolicy.of(planner), num_workers
        #: For each skipped sample, how many that are kept come before it.
        self._gaps = np.array([entry.index - n for n, entry in enumerate(built.skipped)], np.int64)
        self._proved = dict.fromkeys(probed_calls(planner), True)
        self._reader: RecordReader | None = None

    def workers(self, count: int) -> int:
        workers = self._policy.workers(count, self._asked)
        return workers if self._asked else min(workers, _MOST_WORKERS)

    def release(self) -> None:
        self.sites.release()
        self._reader = None

    __del__ = release  # The working copy is in a cycle, and would keep its files until a collection.

    def make(self, positions: list[int]) -> ComputedRecords:
        with _Process.lock:
            if _Process.forked:  # It opens the dataset's files for itself.
                release_idle()
            _Process.idle.discard(self)
            try:
                made = self._make(positions)
            finally:
                _Process.idle.add(self)
            if None in made.records.values():  # Those are about to be read from the dataset itself.
                release_idle()
            return made

    def _make(self, positions: list[int]) -> ComputedRecords:
        indices = (positions + np.searchsorted(self._gaps, positions, "right")).tolist()
        try:
            return ComputedRecords(dict(zip(positions, self._records(indices), strict=True)))
        except PlanViolation:
            release_idle()  # Another cache of this dataset may be in the way.
        records: dict[int, Record | None] = {}
        warning = None
        for position, index in zip(positions, indices, strict=True):
            try:
                (records[position],) = self._records([index])
            except PlanViolation as violation:
                if isinstance(violation.__cause__, Unscalable):
                    raise violation.__cause__ from None
                records[position] = None
                # One that fails will raise its own error, when it runs as written.
                if not violation.error:
                    warning = self._warning(index, violation.cause)
        return ComputedRecords(records, warning)

    def _records(self, indices: list[int]) -> list[Any]:
        self._reader = self._reader or RecordReader(
            self.sites, self.monitor, self._plan, 0, False, rechecked=()
        )
        with self.monitor.fork_rng(0):
            records: list[Any] = list(self._reader.records(indices, None))
        if not all(self._is_proved(calls_of(record.schema)) for record in records):
            raise PlanViolation(None, "it calls its transforms in a way that no cached sample does")
        return records

    def _is_proved(self, calls: tuple[int, ...]) -> bool:
        if calls not in self._proved:
            self._proved[calls] = any(calls_of(schema) == calls for schema in self._stored.schemas)
        return self._proved[calls]

    def _warning(self, index: int, cause: str) -> str:
        size = ", at full size" if self.sites.short_side else ""
        return (
            f"{name_sample(self.sites.dataset, index)} is beyond max_bytes, and does what the build did not "
            f"see: {cause}. Such samples run as written{size}, so "
            "nothing is frozen, but their draws differ from those under a larger budget. "
            "If a step is random, mark it stochastic()."
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out sites and generators, which are known by identity. A copy finds them anew."""
        sites = self.sites.dataset, self.sites.choice
        return {**vars(self), "sites": sites, "monitor": None, "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.sites = Sites.like(*state["sites"])
        self.monitor = RNGMonitor([self.sites.dataset, *self.sites.transforms])
