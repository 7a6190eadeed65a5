"""Fills the memory store."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..introspect.naming import files_of
from ..records.layout import Record, Schema
from ..runtime.progress import progress_bar
from ..storage.memory import INDEX_BYTES, MemoryWriter
from ..storage.sources import Stamp
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from ..tracing.sites import Sites
from .allowance import Allowance
from .budget import MemoryBudget, estimate
from .fingerprint.file_tracker import FileTracker
from .options import BuildResult, Options, Skipped
from .record_reader import RecordReader, spans_for

_WRITE_SIZE = 1 << 18


class Stamps(FileTracker):
    """The source files by their stamps alone, which is enough among the ranks of one run."""

    def found(self) -> dict[str, Stamp]:
        return {path: stamp for path, stamp in self._stamps.items() if path not in self._written}

    def add(self, found: dict[str, Stamp]) -> None:
        for path, stamp in found.items():
            self._stamps.setdefault(path, stamp)

    def fresh(self) -> "Stamps":
        return Stamps(self._absolute)


class _Filled(NamedTuple):
    span: range
    starts: np.ndarray
    schemas: list[Schema]
    #: -1 for a skipped sample.
    schema_ids: np.ndarray
    nbytes: int
    skipped: list[Skipped]
    sources: dict[str, Stamp] | None = None


def fill(planner: Planner, options: Options, plan: Plan, workers: int) -> BuildResult:
    """Raises Surprise if the plan turns out not to hold."""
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
    reading = RecordReader(planner, plan, workers, options.skip)
    spans: Iterable[range] = spans_for(planner, workers)
    allowance = None if options.max_bytes is None else Allowance(options.max_bytes, reading.check)
    if allowance and not options.skip:  # The length depends on which of the other samples can be read.
        spans = takewhile(lambda _: allowance.end is None, spans)
    with closing(MemoryWriter()) as writer, progress_bar(expected, options.progress) as bar:
        job = partial(_fill_span, reading, writer, allowance)
        if isinstance(planner.sites.opens, Stamps):
            job = partial(_noting_sources, planner.sites, job)
        with closing(reading.run(job, spans)) as results:
            for filled in results:
                if filled.sources:
                    planner.sites.opens.add(filled.sources)
                numbers = np.array(
                    [*(schemas.setdefault(schema, len(schemas)) for schema in filled.schemas), -1]
                )
                starts[filled.span.start : filled.span.stop] = filled.starts
                schema_ids[filled.span.start : filled.span.stop] = numbers[filled.schema_ids]
                skipped += filled.skipped
                done += len(filled.span)
                nbytes += filled.nbytes + INDEX_BYTES * int((filled.schema_ids >= 0).sum())
                if nbytes > budget.limit:  # The estimate was too low.
                    budget.require(nbytes * count / done, count, options.max_bytes)
                bar.total = max(expected, done)
                bar.update(len(filled.span))
        bar.total, stored = done, schema_ids >= 0
        store = writer.publish(schemas, starts[stored], schema_ids[stored])
        return BuildResult(plan, store, sorted(skipped), end=allowance.end if allowance else None)


def _noting_sources(sites: Sites, job: Callable[[range], _Filled], span: range) -> _Filled:
    outer = sites.opens
    sites.opens = stamps = outer.fresh()
    try:
        if files_of(sites.dataset, span[0]):  # Listed files count even if a C library opens them.
            for file in (file for index in span for file in files_of(sites.dataset, index)):
                stamps.note(file)
        return job(span)._replace(sources=stamps.found())
    finally:
        sites.opens = outer


def _fill_span(
    reading: RecordReader, writer: MemoryWriter, allowance: Allowance | None, span: range
) -> _Filled:
    """Writes the records straight into the store."""
    starts, schema_ids = np.zeros(len(span), np.int64), np.full(len(span), -1, np.int32)
    schemas: dict[Schema, int] = {}
    pending: list[bytes] = []
    skipped = []
    first = size = total = 0
    records: Iterable[Record | Skipped] = reading.records(span)
    fitting = len(span)
    if allowance:
        records = list(records)
        fitting = allowance.take(span, [None if isinstance(r, Skipped) else len(r.data) for r in records])
    for row, record in enumerate(records):
        if isinstance(record, Skipped):
            skipped.append(record)
        elif row < fitting:
            starts[row], schema_ids[row] = size, schemas.setdefault(record.schema, len(schemas))
            pending.append(record.data)
            size += len(record.data)
        if size >= _WRITE_SIZE or row == len(span) - 1:
            starts[first : row + 1] += writer.append(b"".join(pending))
            pending, first, size, total = [], row + 1, 0, total + size
    return _Filled(span, starts, list(schemas), schema_ids, total, skipped)
