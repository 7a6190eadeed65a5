"""A build on disk under `max_bytes` or `short_side`. Under a budget, it is a build of the first samples."""

import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from ..errors import CacheError
from ..naming import files_of
from ..progress import progress_bar
from ..split.plan import Plan
from ..store.backend import ENTRY_BYTES
from ..store.disk import DiskStore
from .budget import estimate, smaller, stored_size
from .options import Built, Skipped
from .reading import Reading, spans_for
from .staging import Staging

#: What a cache takes beside its samples and its recipe: pages or metadata, and the rest of the manifest.
_OVERHEAD = {"lmdb": 48 << 10, "zarr": 6 << 10}
#: A source file's line, beside its path.
_SOURCE_BYTES = 72
#: Padding grows with the cache.
_PADDING = 1.005
#: With a budget of this many times the estimate, all is built without measuring first.
_AMPLE = 4


class NothingFits(CacheError):
    """A cache on disk with even one sample would be over the budget."""


class LimitedStaging(Staging):
    """Shards are written in any order and cannot be taken back, so the samples are measured first."""

    def fill(self, plan: Plan, workers: int) -> Built:
        self._count = len(self._planner.sites.dataset)
        limit = self._options.max_bytes
        built = super().fill(plan, workers) if limit is None else self._fill_within(limit, plan, workers)
        assert isinstance(built.store, DiskStore)
        built.store.manifest.short_side = self._planner.sites.short_side
        return built

    def _fill_within(self, limit: int, plan: Plan, workers: int) -> Built:
        planner, options, whole = self._planner, self._options, self._count
        size_of = stored_size(options.compression)
        room = limit - _OVERHEAD[self._backend] - len(json.dumps(self._recipe(plan)))
        size = estimate(planner, plan, None, ENTRY_BYTES, size_of)
        if not self.has_shards:  # Before measuring, which may take hours. Shards have taken their space.
            budget = self._budget()
            budget.smaller = partial(smaller, planner, plan, ENTRY_BYTES, size_of)
            budget.require(size * whole, whole, limit)
        if _AMPLE * whole * size <= room:
            if self._nbytes(built := super().fill(plan, workers), plan) <= limit:
                return built
            self.discard()
        totals, skipped = self._measure(plan, workers, room, size_of)
        most = whole
        while count := min(most, int(np.searchsorted(totals, room, "right"))):
            self._count = count
            beyond = [entry for entry in skipped if entry.index >= count]
            for file in (file for entry in beyond for file in files_of(planner.sites.dataset, entry.index)):
                planner.sites.opens.note(file)  # So that its repair is noticed.
            built = super().fill(plan, workers)
            assert isinstance(built.store, DiskStore)
            if count < whole:
                rest = {"samples": whole, "max_bytes": limit, "skipped": beyond if options.skip else None}
                built.store.manifest.partial = rest
                built = built._replace(skipped=[*built.skipped, *beyond], end=count)
                planner.keep_probes()
            if (over := self._nbytes(built, plan) - limit) <= 0:
                return built
            self.discard()
            room, most = int(totals[count - 1]) - over, count - 1
        raise NothingFits

    def _recipe(self, plan: Plan) -> dict[str, Any]:
        recipe = super()._recipe(plan)
        is_whole = self._count == len(self._planner.sites.dataset)
        return recipe if is_whole else {**recipe, "part": [self._count, self._options.max_bytes]}

    def _nbytes(self, built: Built, plan: Plan) -> int:
        """Of the folder, once it has its manifest."""
        assert isinstance(built.store, DiskStore)
        hints = self._planner.hints(self._planner.probes)
        return built.store.nbytes + len(json.dumps([vars(built.store.manifest), self._recipe(plan), hints]))

    def _measure(
        self, plan: Plan, workers: int, room: int, size_of: Callable[[bytes], int]
    ) -> tuple[np.ndarray, list[Skipped]]:
        """The running total of the samples' sizes, until past `room`; and all samples that are skipped."""
        planner, skip, total = self._planner, self._options.skip, 0
        if room <= 0:
            raise NothingFits
        count = len(planner.sites.dataset)
        sizes = np.full(count, np.inf)
        skipped: list[Skipped] = []
        reading = Reading(planner, plan, workers, skip)
        spans = takewhile(lambda _: skip or total <= room, spans_for(planner, workers))
        job = partial(_sizes, reading, planner.sites.dataset, size_of)
        opens, planner.sites.opens = planner.sites.opens, None
        try:
            bar = progress_bar(count, self._options.progress, verb="measuring")
            with bar, closing(reading.run(job, spans)) as results:
                for span, found, unreadable in results:
                    sizes[span.start : span.stop] = found
                    total += sum(found)
                    skipped += unreadable
                    bar.update(len(span))
        finally:
            planner.sites.opens = opens
        return sizes.cumsum() * _PADDING, sorted(skipped)


def _sizes(
    reading: Reading, dataset: Any, size_of: Callable[[bytes], int], span: range
) -> tuple[range, list[int], list[Skipped]]:
    lines = sum(len(file) + _SOURCE_BYTES for file in set(files_of(dataset, span[0])))
    sizes, skipped = [], []
    for record in reading.records(span):
        if isinstance(record, Skipped):
            skipped.append(record)
        sizes.append(ENTRY_BYTES + lines + (0 if isinstance(record, Skipped) else size_of(record.data)))
    return span, sizes, skipped
