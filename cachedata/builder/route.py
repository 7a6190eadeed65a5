"""Tells, before a build, whether a split that is safe would also be fast."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ..runtime.log import ignoring_errors
from ..runtime.platform.limits import thread_time
from ..tracing.plan import Plan, Unsplittable
from ..tracing.planner import Planner
from ..tracing.shortfalls import first_input, holds_only_file_names
from ..tracing.whole_samples import ANSWERS_REFUSALS
from ..transforms.steps import Arguments
from .fingerprint.file_tracker import FileTracker, live_steps
from .options import Options

#: Copying a smaller record out of the cache costs too little to matter.
_LARGE = 1 << 20
#: How many times longer that must take than the dataset's own code, so that noise decides nothing.
_MARGIN = 4
_TRIES = 3


class BetterRecorded(Unsplittable):
    """The split would be right, but the recorded route is faster if it caches anything."""


def check_route(planner: Planner, options: Options) -> None:
    """Raise BetterRecorded or, if no cache would be faster than none, Unsplittable."""
    if not options.may_record:
        return
    plan = planner.plan()
    if plan.freezes_randomness:
        return
    if step := _loading_step(planner, plan):
        raise BetterRecorded(f"its files are read by `{step}`, which runs in each epoch", "")
    if any(cut.whole_because == ANSWERS_REFUSALS for cut in plan.values()):
        raise BetterRecorded(ANSWERS_REFUSALS, "")
    if options.root is None and _is_slower_than_source(planner, plan):
        cause = "it holds its samples in memory already, and copying each out of a cache would only cost time"
        raise Unsplittable(cause, "Pass it to the loader without CachedDataset.")


def _loading_step(planner: Planner, plan: Plan) -> str | None:
    """Name the first live step that is not batched, if live steps read far more than the records hold."""
    unbatched = (
        s.name
        for cut in plan.values()
        for s, why in zip(cut.live, cut.fallback_reasons[cut.at :], strict=True)
        if why
    )
    if (name := next(unbatched, None)) is None or not planner.records:
        return None
    if isinstance(tracker := planner.files, FileTracker):
        cached = tracker.stamps(ignoring=live_steps(plan))
        sizes = [stamp[0] for path, stamp in tracker.stamps().items() if path not in cached]
        # One file for all samples is a font or a table.
        if len(sizes) > 1 and sum(sizes) > _MARGIN * sum(len(r.data) for r in planner.records.values()):
            return name
    return name if any(map(holds_only_file_names, planner.records.values())) else None


def _is_slower_than_source(planner: Planner, plan: Plan) -> bool:
    """Return whether nothing is batched, and the dataset only takes a view of what it holds or maps."""
    if not plan.live or any(cut.at or not all(cut.fallback_reasons) for cut in plan.values()):
        return False
    if not planner.records or min(len(record.data) for record in planner.records.values()) < _LARGE:
        return False
    index, record = next(iter(planner.records.items()))
    if any(node.tag == "pil" for node in record.schema.walk()):  # Their calls are recorded, and batched.
        return False

    def read() -> None:
        with suppress(_Reached):
            planner.sites.read(index, _UpToFirstCall())

    with ignoring_errors("timing a sample"), planner.monitor.fork_rng(0):
        # Another process may hold up either, so the cache is given the clock that leaves that out.
        copying = _least(lambda: first_input(record), thread_time)
        return copying > _MARGIN * _least(read, time.perf_counter)
    return False


def _least(action: Callable[[], Any], clock: Callable[[], float]) -> float:
    seconds = []
    for _ in range(_TRIES):
        start = clock()
        action()
        seconds.append(clock() - start)
    return min(seconds)


class _Reached(BaseException):
    pass


class _UpToFirstCall:
    def called(self, site: int, arguments: Arguments) -> NoReturn:
        raise _Reached

    def trace_into(self, site: int, inside: Any, arguments: Arguments) -> Any:
        return inside(*arguments.args, **arguments.kwargs)

    def touched(self, site: int, harmless: bool) -> None:
        """Allow it, since nothing is stored."""
