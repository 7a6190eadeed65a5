"""Refuses a cache that will not fit, before it is built."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from .. import machine
from ..errors import CacheError
from ..machine import format_bytes
from ..split.capture import Capture
from ..split.plan import Plan
from ..split.planner import Planner
from .probing import spread


class Budget:
    def __init__(self, limit: float, free: str, *options: str) -> None:
        self.limit = int(limit)
        self._free, self._options = free, options

    def require(self, nbytes: float, count: int) -> None:
        """`nbytes` is the expected size of all `count` samples."""
        if nbytes > self.limit:
            options = (
                "put a Resize before the first random step, so that smaller images are stored",
                f"cache a Subset of up to about {int(count * self.limit / nbytes):,} samples",
                *self._options,
                "or pass the dataset to the loader without CachedDataset.",
            )
            raise CacheError(
                f"The cache would take about {format_bytes(nbytes)} ({count:,} samples of "
                f"{format_bytes(nbytes / count)}), and only {self._free}. You can:\n  - "
                + ";\n  - ".join(options)
            )


class MemoryBudget(Budget):
    def __init__(self) -> None:
        free = machine.free_memory()
        super().__init__(
            0.9 * free,  # The rest is left for the model, the workers and the batches in flight.
            f"{format_bytes(free)} of memory is free, cgroup limits included",
            "keep the cache on disk, with path=",
            "give this process more memory",
        )


class DiskBudget(Budget):
    def __init__(self, root: Path) -> None:
        free = shutil.disk_usage(root).free
        super().__init__(
            0.97 * free,
            f"{format_bytes(free)} of disk space is free in {root}",
            "choose a path on a larger disk",
            f"make room: `cachedata ls {root}` shows the caches there, and `cachedata prune` removes them",
        )


def estimate(
    planner: Planner, plan: Plan, budget: Budget | None, extra: int, size_of: Callable[[bytes], int] = len
) -> float:
    """The bytes for each sample, which takes `extra` beside its record."""
    count = len(planner.sites.dataset)
    sizes = [size_of(record.data) for record in planner.records.values()] or [0]
    close_call = budget is None or budget.limit / 4 < np.mean(sizes) * count < budget.limit * 4
    if len(set(sizes)) > 1 and close_call:
        capture = Capture(planner.sites, plan, planner.watch, careful=True)
        with planner.watch.borrowed(0):
            for index in spread(count, 64):  # A few probes are not enough.
                with suppress(Exception):  # The build reports these.
                    sizes.append(size_of(capture.record(index).data))
    return float(np.mean(sizes)) + extra
