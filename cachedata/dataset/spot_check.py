"""Recomputes a small share of the records as the epochs go by, to find what no snapshot or detector sees."""

import math
import mmap
import time
from bisect import bisect_left
from contextlib import closing
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from ..builder.on_demand import release_idle
from ..builder.options import BuildResult
from ..builder.probing import one_thread, stored_record
from ..introspect.objects import users_functions
from ..introspect.randomness import RNGMonitor, forgetting_new_generators
from ..records.layout import Record
from ..runtime.log import ignoring_errors
from ..tracing.capture import Capture, CutFails
from ..tracing.planner import Planner
from ..tracing.sites import Sites
from .memos import our_own_reads

#: The most to recompute: one in this many samples that are served, in this share of the time.
_ONE_IN, _SHARE = 64, 0.01
#: Where there is cause for doubt, this many more in each epoch, in this many seconds beyond that share.
_IN_DOUBT, _OVERDRAFT = 2, 0.05
#: Places in the counts that forked workers share. The last is 1 more than a sample's index, or else 0.
_SERVED, _DONE, _SECONDS, _IS_RANDOM, _DIFFERENT = range(5)


class Difference(NamedTuple):
    """A sample whose record is not what the dataset gives."""

    sample: int
    #: Whether it also differed from one read to the next.
    is_random: bool


class SpotCheck:
    def __init__(self, planner: Planner, built: BuildResult) -> None:
        self.dataset, self._choice = planner.sites.dataset, planner.sites.choice
        self._plan, self._store = built.plan, built.store
        self._skipped = [entry.index for entry in built.skipped]
        self._end = len(self.dataset) if built.end is None else built.end
        self._each = planner.seconds_per_record
        self._start()

    def _start(self) -> None:
        self._counts: Any = memoryview(mmap.mmap(-1, 8 * 5)).cast("d")
        self._started = time.monotonic()
        #: Where the round through the samples begins. It differs between runs, and takes no draw.
        self._first = time.monotonic_ns()

    def serve(self, count: int) -> None:
        self._counts[_SERVED] += count

    @property
    def served(self) -> int:
        """How many samples have been asked for, here and in forked workers."""
        return int(self._counts[_SERVED])

    @property
    def difference(self) -> Difference | None:
        """What this process or a forked worker has found."""
        found = self._counts[_DIFFERENT]
        return Difference(int(found) - 1, bool(self._counts[_IS_RANDOM])) if found else None

    def run(self, length: int, in_doubt: bool, at_once: bool) -> bool:
        """Recompute the samples that are due, and return whether any were. `length` is an epoch's."""
        counts, start = self._counts, time.monotonic()
        # The first epoch is served from records that were made or rechecked just now.
        later = max(self.served - length, 0)
        due = later // _ONE_IN + in_doubt * _IN_DOUBT * math.ceil(later / max(length, 1)) - int(counts[_DONE])
        due = min(max(due, at_once * _IN_DOUBT), self._end)
        seconds = _SHARE * (start - self._started) - counts[_SECONDS] + (in_doubt or at_once) * _OVERDRAFT
        if due <= 0 or seconds < self._each or not self._is_needed:
            return False
        try:
            with ignoring_errors("preparing to recompute samples"):
                self._recompute(due, start + seconds)
        finally:
            counts[_SECONDS] += time.monotonic() - start
        return True

    @cached_property
    def _is_needed(self) -> bool:
        """Whether there is code that is not trusted, and its results are meant to repeat."""
        return not self._plan.freezes_randomness and any(users_functions([self.dataset]))

    def reader(self) -> "_Reader":
        return _Reader(self)

    def has_record(self, index: int) -> bool:
        before = bisect_left(self._skipped, index)
        return self._skipped[before : before + 1] != [index]

    def _recompute(self, count: int, deadline: float) -> None:
        release_idle()
        with our_own_reads(), forgetting_new_generators([self.dataset]), closing(self.reader()) as reader:
            for _ in range(count):
                index = self._next_index()
                # The cache outlives a source that has been closed or removed.
                with ignoring_errors("recomputing a sample"):
                    self._compare(reader, index)
                if self.difference or time.monotonic() + self._each > deadline:
                    break

    def _next_index(self) -> int:
        """Return the next sample of a round that comes to each once, and spreads them evenly."""
        strides = range(max(round(0.618 * self._end), 1), self._end + 1)
        stride = next(stride for stride in strides if math.gcd(stride, self._end) == 1)
        self._counts[_DONE] += 1
        return (self._first + stride * int(self._counts[_DONE])) % self._end

    def _compare(self, reader: "_Reader", index: int) -> None:
        if not self.has_record(index):
            return
        stored = stored_record(self._store, index - bisect_left(self._skipped, index))
        if (record := reader.record(index, 0)) == stored:
            return
        is_random = reader.record(index, 1) != record
        if is_random or reader.on_one_thread(index) != stored:
            self._counts[_IS_RANDOM], self._counts[_DIFFERENT] = is_random, index + 1

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:  # That worker cannot tell us what it serves.
            self.serve(self._end)
        return {name: value for name, value in vars(self).items() if name != "_counts"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()
        self.serve(self._end)


class _Reader:
    """A maker of records on a working copy. It leaves the dataset and every generator as they were."""

    def __init__(self, check: SpotCheck) -> None:
        self._sites = Sites.like(check.dataset, check._choice)
        self._monitor = RNGMonitor([check.dataset, *self._sites.transforms])
        self._capture = Capture(self._sites, check._plan, self._monitor, careful=True)

    @property
    def copies(self) -> list[tuple[Any, Any]]:
        """The dataset and the holders in it, each with the copy that is read."""
        self._sites.answering_to(self._capture)  # Later, that would undo what is done to their callables.
        return self._sites.working().pairs

    def record(self, index: int, attempt: int) -> Record | None:
        """Return the sample's record, or None if the plan no longer fits it."""
        with self._monitor.fork_rng(2 * index + attempt):
            try:
                return self._capture.record(index, None)
            except CutFails:
                return None

    def on_one_thread(self, index: int) -> Record | None:
        """Return the record as a build's worker makes it. A large sum's last bit depends on the threads."""
        with one_thread():
            return self.record(index, 0)

    def close(self) -> None:
        self._sites.release()
