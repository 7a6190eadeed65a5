"""The steps of every build: probe, fill, audit, and start over if a sample violates the plan."""

import pickle
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..introspect.randomness import forgetting_new_generators
from ..records.layout import Record, Schema
from ..runtime import machine
from ..runtime.log import ignoring_errors
from ..runtime.processes import can_fork
from ..tracing.capture import KEEPS_RESULTS
from ..tracing.placeholder import ResultUsed
from ..tracing.plan import Plan, Unsplittable
from ..tracing.planner import MOVE_RANDOMNESS, Planner
from .options import BuildResult, Options
from .probing import on_one_thread, probe, recompute, spread, stored_record
from .record_reader import PlanViolation, RecordReader

_MOST_ATTEMPTS = 8
#: Builds shorter than this, in seconds, would spend longer on starting workers.
_WORTH_FORKING = 0.1
#: Under a budget, this many samples from all over the dataset are read before the plan is trusted.
_WIDE_CHECK = 64


@contextmanager
def planning(dataset: Any, short_side: int | None = None) -> Iterator[Planner]:
    """Yield a planner for the dataset. Raises Unsplittable if no cut is safe."""
    with forgetting_new_generators([dataset]), closing(Planner(dataset, short_side)) as planner:
        try:
            yield planner
        except ResultUsed:
            raise Unsplittable(KEEPS_RESULTS, "Remove that memo: the cache takes its place.") from None


def build(
    planner: Planner,
    options: Options,
    fill_store: Callable[[Plan, int], BuildResult],
    discard: Callable[[], None] = lambda: None,
) -> BuildResult:
    """Plan, and call `fill_store(plan, workers)`. `discard` forgets records that proved wrong."""
    probe(planner, options.skip)
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        plan = planner.plan()
        try:
            if options.max_bytes is not None:
                plan = _check_widely(planner, plan, options.skip)
            workers = WorkerPolicy.of(planner).workers(len(planner.sites.dataset), options.num_workers)
            return _audit(planner, fill_store(plan, workers))
        except PlanViolation as violation:
            # A probe either explains the violation, or raises the sample's own error with its traceback.
            if violation.index is not None and planner.probe(violation.index) and attempt < _MOST_ATTEMPTS:
                continue
            if violation.error:
                cause_of_error = violation.__cause__
                raise violation.error from None if cause_of_error is violation.error else cause_of_error
            cause = violation.cause
            discard()
            if planner.wary:
                break
            planner.become_wary()
    raise Unsplittable(cause, MOVE_RANDOMNESS)


class WorkerPolicy(NamedTuple):
    """The facts that decide how many processes make records."""

    seconds_per_record: float
    #: False if the samples have a local class, which workers could not send back.
    portable: bool

    @classmethod
    def of(cls, planner: Planner) -> "WorkerPolicy":
        with ignoring_errors("pickling the probes' schemas"):
            pickle.dumps([record.schema for record in planner.records.values()])
            return cls(planner.seconds_per_record, True)
        return cls(planner.seconds_per_record, False)

    def workers(self, count: int, asked: int | None) -> int:
        if not self.portable or not can_fork():
            return 0
        if asked is not None:
            return min(asked, count)
        cores = min(machine.cores(), count)
        return cores if cores > 1 and self.seconds_per_record * count > _WORTH_FORKING else 0


def _check_widely(planner: Planner, plan: Plan, skip: bool) -> Plan:
    """Return the plan after reading samples that a partial build would not. Raises PlanViolation."""
    indices = spread(len(planner.sites.dataset), _WIDE_CHECK)
    reader = RecordReader(planner.sites, planner.monitor, plan, 0, skip)
    with planner.monitor.fork_rng(0):
        records = zip(reader.records(indices, planner.files), indices, strict=True)
        seen = {calls_of(record.schema): index for record, index in records if isinstance(record, Record)}
    for calls in sorted(seen.keys() - probed_calls(planner)):
        planner.probe(seen[calls])
    return planner.plan()


def first_difference(planner: Planner, built: BuildResult) -> int | None:
    """Return a probe whose stored record differs from the one that it gave at first."""
    skipped = [entry.index for entry in built.skipped]
    for index, record in planner.records.items():
        before = bisect_left(skipped, index)
        if skipped[before : before + 1] == [index] or not built.covers(index):
            continue
        if (stored := stored_record(built.store, index - before)) == record:
            continue
        with ignoring_errors("reading a probe again"):
            repeats = recompute(planner, built.plan, index) == record
            if repeats and stored == on_one_thread(planner, built.plan, index):
                continue
        return index
    return None


def _audit(planner: Planner, built: BuildResult) -> BuildResult:
    """Check what was stored against the probes, and prove each sequence of calls that no probe made."""
    plan, store = built.plan, built.store
    if not plan.freezes_randomness and (index := first_difference(planner, built)) is not None:
        raise PlanViolation(None, f"sample {index} differs from one read to the next")
    proved = probed_calls(planner)
    unproved = {calls: n for n, calls in enumerate(map(calls_of, store.schemas)) if calls not in proved}
    if not unproved:
        return built
    origins = origins_of(planner, built)
    schema_ids = store.schema_ids(np.arange(len(origins)))
    for number in unproved.values():
        planner.probe(int(origins[np.argmax(schema_ids == number)]))
    revised = planner.plan()
    if {site: cut.at for site, cut in revised.items()} != {site: cut.at for site, cut in plan.items()}:
        raise PlanViolation(None, "its samples call their transforms in different ways")
    return built._replace(plan=revised)


def origins_of(planner: Planner, built: BuildResult) -> np.ndarray:
    """Return each stored sample's index in the source."""
    origins = np.delete(np.arange(len(planner.sites.dataset)), [entry.index for entry in built.skipped])
    return origins if built.end is None else origins[origins < built.end]


def calls_of(schema: Schema) -> tuple[int, ...]:
    """Return the sites whose calls a record defers."""
    return tuple(call.meta for call in schema.children[:-1])


def probed_calls(planner: Planner) -> set[tuple[int, ...]]:
    return {calls_of(record.schema) for record in planner.records.values()}
