"""Refuses a cache that will not fit, before it is built."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import CacheError
from ..runtime.log import ignoring_errors
from ..runtime.machine import DISK_SHARE
from ..runtime.platform import limits
from ..runtime.sizes import format_bytes
from ..storage.backends.zarr_writer import LARGEST_PIECE, zstd
from ..tracing.capture import Capture
from ..tracing.downscale import Unscalable, downscaled
from ..tracing.pixels import sized_already
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .probing import spread

_SHORT_SIDES = (256, 128, 64, 32, 16)
_ESTIMATED_FROM = 64
_FEWEST_TO_REFUSE = 4
#: A compressed piece's frame, and its entry in the table.
_PIECE_BYTES = 32


class Budget:
    def __init__(self, limit: float, free: str, *options: str) -> None:
        self.limit = int(limit)
        self._free, self._options = free, options
        #: A `short_side` that would help, and the bytes for each sample under it. `estimate` sets it.
        self.smaller: Callable[[], tuple[int, float] | None] = lambda: None

    def require(self, nbytes: float, count: int, max_bytes: int | None = None) -> None:
        """Raise CacheError unless `count` samples fit, which are expected to take `nbytes` in all."""
        if nbytes <= self.limit or (max_bytes is not None and max_bytes <= self.limit):
            return
        options = [
            f'pass max_bytes="{format_bytes(0.9 * self.limit)}", which caches what fits and computes the '
            "rest in each epoch, with the same results",
            "put a Resize before the first random step, so that smaller images are stored",
            f"cache a Subset of up to about {int(count * self.limit / nbytes):,} samples",
            *self._options,
            "or pass the dataset to the loader without CachedDataset.",
        ]
        if smaller := self.smaller():
            side, total = smaller[0], smaller[1] * count
            about = format_bytes(total) + (" (still too much)" if total > self.limit else "")
            options.insert(1, f"pass short_side={side}, which stores the images downscaled, in about {about}")
        allowed = f"max_bytes allows {format_bytes(max_bytes)}, " if max_bytes else ""
        raise CacheError(
            f"The cache would take about {format_bytes(nbytes)} ({count:,} samples of "
            f"{format_bytes(nbytes / count)}), {allowed}and only {self._free}. You can:",
            *(f"  - {option};" for option in options[:-1]),
            f"  - {options[-1]}",
        )


class MemoryBudget(Budget):
    def __init__(self) -> None:
        free = limits.free_memory()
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
            DISK_SHARE * free,
            f"{format_bytes(free)} of disk space is free in {root}",
            "choose a path on a larger disk",
            f"make room: `cachedata ls {root}` shows the caches there, and `cachedata prune` removes them",
        )


def estimate(
    planner: Planner, plan: Plan, budget: Budget | None, extra: int, size_of: Callable[[bytes], int] = len
) -> float:
    """Return the mean bytes for a sample, which takes `extra` beside its record."""
    count = len(planner.sites.dataset)
    sizes = {index: size_of(record.data) for index, record in planner.records.items()}
    if budget is not None:
        budget.smaller = partial(smaller, planner, plan, extra, size_of)
    if not sizes:
        return extra
    total = float(np.mean(list(sizes.values()))) * count
    varies = len(set(sizes.values())) > 1 and (budget is None or total > budget.limit / 4)
    if varies or (budget is not None and total > budget.limit and len(sizes) < _FEWEST_TO_REFUSE):
        capture = Capture(planner.sites, plan, planner.monitor, careful=True)
        with planner.monitor.fork_rng(0):
            for index in sorted({*spread(count, _ESTIMATED_FROM)} - {*sizes}):  # A few probes are not enough.
                with ignoring_errors("estimating the cache's size"):  # The build reports these.
                    sizes[index] = size_of(capture.record(index, planner.files).data)
        # The ends were not drawn by chance, and one giant says little of how many there are.
        drawn = sorted(size for index, size in sizes.items() if 0 < index < count - 1)
        if len(drawn) > 1 and drawn[-1] > sum(drawn[:-1]):
            drawn.pop()
        total = sum(sizes.values()) + float(np.mean(drawn or [0])) * (count - len(sizes))
    return total / count + extra


def stored_size(compression: str | None) -> Callable[[bytes], int]:
    """Return a function that estimates what a record takes on disk."""
    if not compression:
        return len
    codec = zstd()

    def packed(data: bytes) -> int:
        pieces = (data[start : start + LARGEST_PIECE] for start in range(0, len(data), LARGEST_PIECE))
        return sum(min(len(codec.encode(piece)), len(piece)) + _PIECE_BYTES for piece in pieces)

    return packed


def smaller(
    planner: Planner, plan: Plan, extra: int, size_of: Callable[[bytes], int]
) -> tuple[int, float] | None:
    """Return the largest usual `short_side` that saves a tenth, and the bytes for a sample under it."""
    if sized_already(plan):
        return None
    records = planner.records.values()
    # Downscaled sizes vary little, so the probes are enough.
    before = sum(size_of(record.data) for record in records)
    with suppress(Unscalable):
        for side in _SHORT_SIDES:
            smaller = (downscaled(record, plan, side, index) for index, record in planner.records.items())
            if (after := sum(size_of(record.data) for record in smaller)) < 0.9 * before:
                return side, after / len(records) + extra
    return None
