"""A build on disk with limits. Under a budget it encodes what it must, and then stores the first samples."""

import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from ..errors import CacheError
from ..introspect.naming import files_of
from ..records.layout import Record
from ..records.transcode import raw_size
from ..runtime.log import ignoring_errors
from ..runtime.progress import progress_bar
from ..storage.backends import BACKENDS
from ..storage.backends.protocol import ENTRY_BYTES
from ..storage.disk import DiskStore
from ..tracing.plan import Plan
from .budget import DoesNotFit
from .disk_build import DiskBuild
from .estimate import estimate, stored_size
from .fill import fill_span
from .fingerprint.file_tracker import FileTracker
from .mix import has_jpegs, may_mix, raw_from
from .options import BuildResult, Skipped
from .probing import recompute
from .record_reader import spans_for
from .spawning import reader_for

#: A source file's line, beside its path.
_SOURCE_BYTES = 76
#: Padding grows with the cache.
_PADDING = 1.005
#: With a budget of this many times the estimate, all is built without measuring first.
_AMPLE = 4


class NothingFits(CacheError):
    """A cache on disk with even one sample would be over the budget, which is the argument."""


class LimitedDiskBuild(DiskBuild):
    """A build that measures the samples first, since shards come in any order and cannot be undone."""

    #: The samples in a shard, once the measuring has settled that.
    _rows: int | None = None

    def fill(self, plan: Plan, workers: int, limit: int | None) -> BuildResult:
        if (fitted := self._job.get("fitted")) not in (
            None,
            limit,
        ):  # The interrupted build had settled on it.
            raise DoesNotFit(fitted)
        self._count, self._rows, self._limit = len(self._planner.sites.dataset), None, limit
        self._raw_from = 1.0 if self._options.compression == "jpeg" else None
        self._tracker.after_probes(plan)
        built = self.fill_shards(plan, workers) if limit is None else self._fill_within(limit, plan, workers)
        assert isinstance(built.store, DiskStore)
        sites, manifest = self._planner.sites, built.store.manifest
        manifest.short_side, manifest.quality = sites.short_side, sites.quality
        return built

    def _fill_within(self, limit: int, plan: Plan, workers: int) -> BuildResult:
        planner, options, whole = self._planner, self._options, self._count
        room = limit - BACKENDS[self._backend].overhead - len(json.dumps(self._recipe(plan)))
        size = estimate(planner, plan, limit, ENTRY_BYTES, options.compression).mean
        if not self.has_shards:  # Before measuring, which may take hours. Shards have taken their space.
            self._budget().require(size * whole, whole, limit)
        most = self._job.get("count", whole)  # An interrupted build may have settled on fewer.
        if most == whole and _AMPLE * whole * size <= room:
            if self._nbytes(built := self.fill_shards(plan, workers), plan) <= limit:
                return built
            self.discard()
        mixes = may_mix(planner, options) and has_jpegs(estimate(planner, plan, None, 0, "jpeg"))
        self._raw_from = 1.0 if mixes else self._raw_from
        sizes, skipped = self._measure(plan, workers, room)
        while True:
            totals = self._mixed(sizes, room) if mixes else sizes[0].cumsum() * _PADDING
            count, self._rows, foreseen = self._fitting(totals[:most], room, size, workers)
            self._count = count
            beyond = [entry for entry in skipped if entry.index >= count]
            for entry in beyond:  # So that a repair is noticed.
                for file in files_of(planner.sites.dataset, entry.index):
                    self._tracker.note(file)
                with ignoring_errors("reading a skipped sample again"):
                    recompute(planner, plan, entry.index)
            self._tracker.add(self._tracker.take())
            built = self.fill_shards(plan, workers)
            assert isinstance(built.store, DiskStore)
            if count < whole:
                rest = {"samples": whole, "max_bytes": limit, "skipped": beyond if options.skip else None}
                built.store.manifest.partial = rest
                built = built._replace(skipped=[*built.skipped, *beyond], end=count)
                planner.keep_probes()
            if (over := self._nbytes(built, plan) - limit) <= 0:
                return built
            self.discard()
            can_encode_more = mixes and built.encoded < np.count_nonzero(sizes[1, :count] < sizes[2, :count])
            room, most = foreseen - over, count if can_encode_more else count - 1

    def _mixed(self, sizes: np.ndarray, room: int) -> np.ndarray:
        """Choose the samples that stay raw, and return the running total of all sizes."""
        stored, encoded, raw = sizes
        share = raw_from(np.stack([encoded, raw], 1), room / _PADDING - stored.sum() - 1)
        self._raw_from = min(share, 1.0) if share else None
        return (stored + (raw - encoded) * (encoded / raw >= share)).cumsum() * _PADDING

    def _fitting(self, totals: np.ndarray, room: int, size: float, workers: int) -> tuple[int, int, int]:
        """Return how many samples to store, how many go in a shard, and the bytes that they take."""
        workers, files_each, empty = self._writers(workers), 1 + len(self._common_fields), self._empty_row
        for count in range(int(np.searchsorted(totals, room, "right")), 0, -1):
            rows = super()._shard_size(count, size, workers, files_each)
            if self._job.get("count") == count:  # The interrupted build had settled on this count.
                rows = self._job["shard_size"]
            # Zarr's last chunk is as large as the others.
            if (nbytes := totals[count - 1] + -count % rows * empty) <= room:
                return count, rows, int(nbytes)
        raise NothingFits(self._limit)

    def _shard_size(self, count: int, sample_bytes: float, workers: int, files_each: int) -> int:
        return self._rows or super()._shard_size(count, sample_bytes, workers, files_each)

    @property
    def _empty_row(self) -> int:
        """The bytes that a missing sample takes."""
        return (
            0 if self._options.compression == "zstd" else sum(field.nbytes for field in self._common_fields)
        )

    def _recipe(self, plan: Plan) -> dict[str, Any]:
        recipe = super()._recipe(plan)
        is_whole = self._count == len(self._planner.sites.dataset)
        if self._raw_from is not None and self._options.compression is None:
            recipe |= {"max_bytes": self._limit, "raw_from": self._raw_from}
        return recipe if is_whole else {**recipe, "part": [self._count, self._limit]}

    def _nbytes(self, built: BuildResult, plan: Plan) -> int:
        """Return the size that the folder will have with its manifest."""
        assert isinstance(built.store, DiskStore)
        hints = self._planner.hints(self._planner.probes)
        return built.store.nbytes + len(json.dumps([vars(built.store.manifest), self._recipe(plan), hints]))

    def _measure(self, plan: Plan, workers: int, room: int) -> tuple[np.ndarray, list[Skipped]]:
        """Return sizes, until the first row adds up to more than `room`, and the skipped samples.

        The rows are all that a sample adds to the folder, its record as measured, and its record raw.
        """
        planner, skip, total = self._planner, self._options.skip, 0
        if room <= 0:
            raise NothingFits(self._limit)
        count = len(planner.sites.dataset)
        sizes = np.ones((3, count))
        sizes[0] = np.inf
        skipped: list[Skipped] = []
        reader = reader_for(planner, plan, workers, self._options, encodes=self._raw_from is not None)
        spans = takewhile(lambda _: skip or total <= room, spans_for(planner, workers))
        # A number is kept in its record and in its field.
        numbers = sum(field.nbytes for field in self._common_fields if not field.moved)
        sink = partial(_MeasuringSink, stored_size(self._options.compression), self._empty_row, numbers)
        results = reader.run(lambda span: fill_span(reader, span, sink(span)), spans)
        with progress_bar(count, self._options.progress, verb="measuring") as bar, closing(results):
            for span, found, unreadable in results:
                sizes[:, span.start : span.stop] = found
                total += found[0].sum()
                skipped += unreadable
                bar.update(len(span))
        self._tracker.disregard()  # Only the files of the samples that will be stored are sources.
        return sizes, sorted(skipped)


class _MeasuringSink:
    """A sink that keeps only sizes. A skipped sample takes `empty` bytes, and any other `extra` more."""

    notes_listed_files = True

    def __init__(self, size_of: Callable[[bytes], int], empty: int, extra: int, span: range) -> None:
        self.tracker = FileTracker(absolute=True)
        self._size_of, self._empty, self._extra, self._span = size_of, empty, extra, span
        self._sizes: list[tuple[int, int, int]] = []

    def add(self, record: Record | None) -> None:
        if record is None:
            self._sizes.append((self._empty, 1, 1))
        else:
            self._sizes.append((self._extra + self._size_of(record.data), len(record.data), raw_size(record)))

    def finish(self, skipped: list[Skipped]) -> tuple[range, np.ndarray, list[Skipped]]:
        sizes = np.array(self._sizes).T
        for entry in skipped:
            sizes[0, entry.index - self._span.start] += len(json.dumps(entry))
        sizes[0] += ENTRY_BYTES + sum(len(path) + _SOURCE_BYTES for path in self.tracker.paths) // len(
            self._span
        )
        return self._span, sizes, skipped
