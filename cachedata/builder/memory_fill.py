"""Fills the memory store."""

import mmap
import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import compress, takewhile
from typing import NamedTuple

import numpy as np

from ..introspect.naming import files_of
from ..records.layout import ALIGN, Record, Schema
from ..records.transcode import raw_size, with_raw_images
from ..runtime.progress import progress_bar
from ..storage.memory import INDEX_BYTES, MemoryWriter
from ..storage.sources import SourceFiles, Stamp
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .budget import DoesNotFit, MemoryBudget
from .estimate import estimate
from .fill import fill_span
from .fingerprint.file_tracker import FileTracker, live_steps
from .fingerprint.source_watch import SourceWatch
from .mix import Steering, has_jpegs, may_mix
from .options import BuildResult, Options, Skipped
from .record_reader import spans_for
from .spawning import reader_for

_WRITE_SIZE = 1 << 18
_PAUSE = 0.001
#: A raw cache is tried first if it is estimated to take no more than this share of the budget.
_NEARLY = 1.01
#: The bytes between two looks at the free memory.
_CHECKED_EVERY = 64 << 20
#: So many paths are remembered, so that a file that all spans read is listed once.
_MOST_REMEMBERED = 10_000


class _SharedBudget:
    """What is left of a budget, for all workers. Spans take turns, so exactly the first samples get it."""

    def __init__(
        self,
        max_bytes: int,
        count: int,
        check: Callable[[], None],
        steering: Steering | None,
        memory: MemoryBudget | None,
    ) -> None:
        """`check` raises if the build has been given up. With `memory`, it yields to other processes."""
        self._count, self._check, self._steering, self._memory = count, check, steering, memory
        self._state = np.frombuffer(mmap.mmap(-1, 3 * 8), np.int64)
        # The store ends in a spare word, and is a whole number of words.
        room = min(max_bytes, 1 << 62) // ALIGN * ALIGN - ALIGN
        self._state[:] = 0, room, -1

    @property
    def end(self) -> int | None:
        """The first sample that did not fit, once there is one."""
        return None if self._state[2] < 0 else int(self._state[2])

    def take(self, span: range, records: list[Record | None]) -> list[Record | None]:
        """Wait for the span's turn, and return the records that fit: raw, where there is room for that."""
        state, steering = self._state, self._steering
        sizes = [0 if record is None else len(record.data) + INDEX_BYTES for record in records]
        raw = {
            row: raw_size(record) + INDEX_BYTES for row, record in enumerate(records) if steering and record
        }
        while state[0] != span.start and self.end is None:
            self._check()
            time.sleep(_PAUSE)
        if self.end is not None:
            return []
        room = int(min(state[1], self._memory.room_now()) if self._memory else state[1])
        if steering:
            chosen = steering.choose(
                [(sizes[row], size) for row, size in raw.items()], room, self._count - span.stop
            )
            raw = dict(compress(raw.items(), chosen))
        totals = np.cumsum([raw.get(row, size) for row, size in enumerate(sizes)])
        fitting = int(np.searchsorted(totals, room, "right"))
        if fitting < len(span):
            state[2] = span.start + fitting
        else:
            state[1] -= totals[-1]
            state[0] = span.stop
        return [
            with_raw_images(record) if record and row in raw else record
            for row, record in enumerate(records[:fitting])
        ]


class _Filled(NamedTuple):
    span: range
    starts: np.ndarray
    schemas: list[Schema]
    #: -1 for a skipped sample.
    schema_ids: np.ndarray
    nbytes: int
    encoded: int
    skipped: list[Skipped]
    sources: dict[str, Stamp]
    written: set[str]


def fill_memory(
    planner: Planner,
    options: Options,
    watch: SourceWatch,
    shared_by_ranks: bool,
    plan: Plan,
    workers: int,
    limit: int | None,
) -> BuildResult:
    """Read the samples into a new memory store. Raises DoesNotFit, or PlanViolation if the plan fails."""
    count, budget = len(planner.sites.dataset), MemoryBudget(shared_by_ranks)
    room = budget.limit if limit is None else min(limit, budget.most)
    mixes = limit is not None and may_mix(planner, options)
    if mixes or room != limit or options.compression:
        size = estimate(planner, plan, room, INDEX_BYTES, options.compression).mean
    else:  # Only the progress bar needs it.
        size = float(np.mean([len(record.data) for record in planner.records.values()] or [0])) + INDEX_BYTES
    if size * count > room and room != limit:
        raise DoesNotFit(budget.limit)
    fill = partial(_fill, planner, options, watch, shared_by_ranks, plan, workers, limit, budget)
    steering = _steering(planner, plan, room) if mixes and size * count > _NEARLY * room else None
    if steering is None:
        built = fill(size, None)
        if built.end is None or not mixes or size * count > _NEARLY * room:
            return built
        if (steering := _steering(planner, plan, room)) is None:
            return built
        del built  # The estimate was too low.
    return fill(steering.least, steering)


def _steering(planner: Planner, plan: Plan, limit: int) -> Steering | None:
    encoded = estimate(planner, plan, None, INDEX_BYTES, "jpeg")
    return Steering(encoded, limit) if has_jpegs(encoded) else None


def _fill(
    planner: Planner,
    options: Options,
    watch: SourceWatch,
    shared_by_ranks: bool,
    plan: Plan,
    workers: int,
    limit: int | None,
    budget: MemoryBudget,
    size: float,
    steering: Steering | None,
) -> BuildResult:
    count = len(planner.sites.dataset)
    expected = count if limit is None or options.skip else min(count, int(limit / size))
    starts, schema_ids = np.empty(count, np.int64), np.full(count, -1, np.int32)
    schemas: dict[Schema, int] = {}
    skipped: list[Skipped] = []
    done = nbytes = checked = encoded = 0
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
    encodes = options.compression == "jpeg" or steering is not None
    reader = reader_for(planner, plan, workers, options, encodes)
    spans: Iterable[range] = spans_for(planner, workers)
    yields_to = None if limit == options.max_bytes else budget
    shared = None if limit is None else _SharedBudget(limit, count, reader.check, steering, yields_to)
    if shared and not options.skip:  # The length depends on which of the other samples can be read.
        spans = takewhile(lambda _: shared.end is None, spans)
    with closing(MemoryWriter()) as writer, progress_bar(expected, options.progress) as bar:

        def job(span: range) -> _Filled:
            listed = watch.is_needed and any(map(os.path.isfile, files_of(reader.dataset, span[0])))
            return fill_span(
                reader, span, _MemorySink(span, writer, shared, listed, encodes), shared_by_ranks or encodes
            )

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
                encoded += filled.encoded
                if nbytes > (budget.limit if limit is None else budget.most):  # The estimate was too low.
                    raise DoesNotFit(budget.limit)
                if limit is None and nbytes > checked + _CHECKED_EVERY:
                    if budget.room_now() < 0:  # What this build has had so far is its share.
                        raise DoesNotFit(nbytes)
                    checked = nbytes
                bar.total = max(expected, done)
                bar.update(len(filled.span))
        bar.total, stored = done, schema_ids >= 0
        store = writer.publish(schemas, starts[stored], schema_ids[stored])
        add_sources(watch.take_last())
        return BuildResult(
            plan, store, sorted(skipped), False, shared.end if shared else None, sources, encoded
        )


class _MemorySink:
    """A sink that appends records straight to the store. Under a budget it first waits for the whole span."""

    def __init__(
        self, span: range, writer: MemoryWriter, shared: _SharedBudget | None, listed: bool, encodes: bool
    ) -> None:
        self._encodes, self._encoded = encodes, 0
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
            self._pending = self._shared_budget.take(self._span, self._pending)
        self._write()
        schemas, files = list(self._schemas), (self.tracker.stamps(), self.tracker.written)
        return _Filled(
            self._span, self._starts, schemas, self._schema_ids, self._nbytes, self._encoded, skipped, *files
        )

    def _write(self) -> None:
        data = b"".join([record.data for record in self._pending if record is not None])
        start, schemas = self._writer.append(data), self._schemas
        for row, record in enumerate(self._pending, self._written_rows):
            if record is not None:
                self._starts[row] = start
                self._schema_ids[row] = schemas.setdefault(record.schema, len(schemas))
                start += len(record.data)
                self._encoded += self._encodes and raw_size(record) > len(record.data)
        self._written_rows += len(self._pending)
        self._nbytes += len(data)
        self._pending, self._pending_bytes = [], 0
