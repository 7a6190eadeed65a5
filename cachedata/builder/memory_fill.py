"""Fills the memory store."""

import mmap
import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..introspect.naming import files_of
from ..records.layout import ALIGN, Record, Schema
from ..runtime.progress import progress_bar
from ..storage.memory import INDEX_BYTES, MemoryWriter
from ..storage.sources import SourceFiles, Stamp
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .budget import MemoryBudget, estimate
from .fill import fill_span
from .fingerprint.file_tracker import FileTracker, live_steps
from .fingerprint.source_watch import SourceWatch
from .options import BuildResult, Options, Skipped
from .record_reader import RecordReader, spans_for

_WRITE_SIZE = 1 << 18
_PAUSE = 0.001
#: So many paths are remembered, so that a file that all spans read is listed once.
_MOST_REMEMBERED = 10_000


class _SharedBudget:
    """What is left of `max_bytes`, for all workers. Spans take turns, so exactly the first samples get it."""

    def __init__(self, max_bytes: int, check: Callable[[], None]) -> None:
        """Make the budget. `check` raises if the build has been given up."""
        self._check = check
        self._state = np.frombuffer(mmap.mmap(-1, 3 * 8), np.int64)
        # The store ends in a spare word, and is a whole number of words.
        room = min(max_bytes, 1 << 62) // ALIGN * ALIGN - ALIGN
        self._state[:] = 0, room, -1

    @property
    def end(self) -> int | None:
        """The first sample that did not fit, once there is one."""
        return None if self._state[2] < 0 else int(self._state[2])

    def take(self, span: range, sizes: list[int | None]) -> int:
        """Wait for the span's turn, and return how many of its samples fit. A skipped one has no size."""
        state = self._state
        while state[0] != span.start and self.end is None:
            self._check()
            time.sleep(_PAUSE)
        if self.end is not None:
            return 0
        totals = np.cumsum([0 if size is None else size + INDEX_BYTES for size in sizes])
        fitting = int(np.searchsorted(totals, state[1], "right"))
        if fitting < len(span):
            state[2] = span.start + fitting
        else:
            state[1] -= totals[-1]
            state[0] = span.stop
        return fitting


class _Filled(NamedTuple):
    span: range
    starts: np.ndarray
    schemas: list[Schema]
    #: -1 for a skipped sample.
    schema_ids: np.ndarray
    nbytes: int
    skipped: list[Skipped]
    sources: dict[str, Stamp]
    written: set[str]


def fill_memory(
    planner: Planner, options: Options, watch: SourceWatch, shared_by_ranks: bool, plan: Plan, workers: int
) -> BuildResult:
    """Read the samples into a new memory store. Raises PlanViolation if the plan does not hold."""
    count, budget = len(planner.sites.dataset), MemoryBudget()
    expected = count
    if options.max_bytes is None or options.max_bytes > budget.limit:
        budget.require(estimate(planner, plan, budget, INDEX_BYTES) * count, count, options.max_bytes)
    elif not options.skip:
        size = np.mean([len(record.data) for record in planner.records.values()] or [0]) + INDEX_BYTES
        expected = min(count, int(options.max_bytes / size))
    starts, schema_ids = np.empty(count, np.int64), np.full(count, -1, np.int32)
    schemas: dict[Schema, int] = {}
    skipped: list[Skipped] = []
    done = nbytes = 0
    watch.after_probes(plan)
    sources, remembered = SourceFiles(), set(watch.written)
    sources.add_mapped(watch.mapped)

    def add_sources(stamps: dict[str, Stamp]) -> None:
        for path, stamp in stamps.items():
            if path not in remembered:
                sources.add(path, stamp)
        if len(remembered) < _MOST_REMEMBERED:
            remembered.update(stamps)

    add_sources(watch.stamps(ignoring=live_steps(plan)))
    reader = RecordReader(planner.sites, planner.monitor, plan, workers, options.skip)
    spans: Iterable[range] = spans_for(planner, workers)
    shared = None if options.max_bytes is None else _SharedBudget(options.max_bytes, reader.check)
    if shared and not options.skip:  # The length depends on which of the other samples can be read.
        spans = takewhile(lambda _: shared.end is None, spans)
    with closing(MemoryWriter()) as writer, progress_bar(expected, options.progress) as bar:

        def job(span: range) -> _Filled:
            listed = watch.is_needed and any(map(os.path.isfile, files_of(reader.dataset, span[0])))
            return fill_span(reader, span, _MemorySink(span, writer, shared, listed), shared_by_ranks)

        with closing(reader.run(job, spans)) as results:
            for filled in results:
                watch.forget([*filled.sources, *filled.written])
                remembered.update(filled.written)
                add_sources(filled.sources)
                numbers = [schemas.setdefault(schema, len(schemas)) for schema in filled.schemas]
                starts[filled.span.start : filled.span.stop] = filled.starts
                schema_ids[filled.span.start : filled.span.stop] = np.array([*numbers, -1])[filled.schema_ids]
                skipped += filled.skipped
                done += len(filled.span)
                nbytes += filled.nbytes + INDEX_BYTES * int((filled.schema_ids >= 0).sum())
                if nbytes > budget.limit:  # The estimate was too low.
                    budget.require(nbytes * count / done, count, options.max_bytes)
                bar.total = max(expected, done)
                bar.update(len(filled.span))
        bar.total, stored = done, schema_ids >= 0
        store = writer.publish(schemas, starts[stored], schema_ids[stored])
        add_sources(watch.take_last())
        return BuildResult(plan, store, sorted(skipped), end=shared.end if shared else None, sources=sources)


class _MemorySink:
    """A sink that appends records straight to the store. Under a budget it first waits for the whole span."""

    def __init__(self, span: range, writer: MemoryWriter, shared: _SharedBudget | None, listed: bool) -> None:
        self.tracker, self.notes_listed_files = FileTracker(absolute=False), listed
        self._span, self._writer, self._shared_budget = span, writer, shared
        self._starts, self._schema_ids = np.zeros(len(span), np.int64), np.full(len(span), -1, np.int32)
        self._schemas: dict[Schema, int] = {}
        self._pending: list[Record | None] = []
        self._pending_bytes = self._nbytes = self._written_rows = 0

    def add(self, record: Record | None) -> None:
        self._pending.append(record)
        if record is not None and self._shared_budget is None:
            self._pending_bytes += len(record.data)
            if self._pending_bytes >= _WRITE_SIZE:
                self._write()

    def finish(self, skipped: list[Skipped]) -> _Filled:
        if self._shared_budget:
            sizes = [None if record is None else len(record.data) for record in self._pending]
            del self._pending[self._shared_budget.take(self._span, sizes) :]
        self._write()
        schemas, files = list(self._schemas), (self.tracker.stamps(), self.tracker.written)
        return _Filled(self._span, self._starts, schemas, self._schema_ids, self._nbytes, skipped, *files)

    def _write(self) -> None:
        data = b"".join([record.data for record in self._pending if record is not None])
        start, schemas = self._writer.append(data), self._schemas
        for row, record in enumerate(self._pending, self._written_rows):
            if record is not None:
                self._starts[row] = start
                self._schema_ids[row] = schemas.setdefault(record.schema, len(schemas))
                start += len(record.data)
        self._written_rows += len(self._pending)
        self._nbytes += len(data)
        self._pending, self._pending_bytes = [], 0
