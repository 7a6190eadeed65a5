"""The steps of every build: probe, fill, audit, and start over if a sample violates the plan."""

import pickle
import random
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import warn
from ..introspect.handles import first_handle
from ..introspect.randomness import forgetting_new_generators
from ..records.encode import Unstorable
from ..records.layout import Record, Schema
from ..runtime import machine
from ..runtime.log import ignoring_errors, logger
from ..runtime.processes import can_fork
from ..tracing.batched_steps import build_device, cached_batched_steps
from ..tracing.capture import KEEPS_RESULTS, Capture
from ..tracing.placeholder import ResultUsed
from ..tracing.plan import UNSTORED, Plan, Unsplittable
from ..tracing.planner import MOVE_RANDOMNESS, Planner
from ..tracing.shortfalls import MAKE_STORABLE, cannot_store
from ..tracing.trust import runs_only_trusted_code
from .budget import DoesNotFit
from .options import BuildResult, Options
from .probing import on_one_thread, probe, probe_uncut_sites, recompute, spread, stored_record, to_recheck
from .record_reader import (
    DREW,
    NeedsThisProcess,
    PlanViolation,
    RecordReader,
    StandIn,
    Unrepeatable,
    Unstored,
)
from .rehearsal import rehearse
from .route import check_route

_MOST_ATTEMPTS = 8
#: Builds shorter than this, in seconds, would spend longer on starting workers.
_WORTH_FORKING = 0.1
#: Under a budget, this many samples from all over the dataset are read before the plan is trusted.
_WIDE_CHECK = 64
#: If a larger share of the samples cannot be stored, the recorded route does more.
_MOST_UNSTORED = 0.25
_SPAN = 8
_SKIPS_RETRIED = 8
_MOST_REPEATS, _REPEAT_SECONDS = 600, 2.0
_LET_IT_RAISE = 'Repair that and wrap the dataset again, or let the error through and pass on_error="skip".'


@contextmanager
def planning(
    dataset: Any, short_side: int | None = None, in_memory: bool = False, quality: int | None = None
) -> Iterator[Planner]:
    """Yield a planner for the dataset. Raises Unsplittable if no cut is safe."""
    with (
        forgetting_new_generators([dataset]),
        closing(Planner(dataset, short_side, in_memory, quality)) as planner,
    ):
        try:
            yield planner
        except ResultUsed:
            raise Unsplittable(KEEPS_RESULTS, "Remove that memo: the cache takes its place.") from None
        if message := planner.warning:
            warn(message)


def build(
    planner: Planner,
    options: Options,
    fill_store: Callable[[Plan, int, int | None], BuildResult],
    discard: Callable[[], None] = lambda: None,
) -> BuildResult:
    """Plan, and call `fill_store(plan, workers, budget)`. `discard` forgets records that proved wrong.

    Each new attempt has more probes, fewer cached steps, no workers or a smaller budget. Raises Unsplittable
    or CacheError.
    """
    probe(planner, options.skip)
    check_route(planner, options)
    attempts, may_fork, has_failed, limit = 1, True, False, options.max_bytes
    while True:
        plan, workers = planner.plan(), 0
        try:
            if limit is not None:
                plan = _check_widely(planner, plan, options.skip)
            rehearse(planner, plan)
            if may_fork:
                workers = WorkerPolicy.of(planner).workers(len(planner.sites.dataset), options.num_workers)
            built = _audit(
                planner, _rechecked(planner, fill_store(plan, workers, limit), workers, options.skip)
            )
            return built if limit == options.max_bytes else built._replace(fitted=limit)
        except DoesNotFit as full:
            limit = full.limit
        except Unstorable as error:  # A store on disk holds fewer types than a record does.
            raise Unsplittable(cannot_store(error, "a sample"), MAKE_STORABLE) from None
        except NeedsThisProcess:
            discard()
            may_fork = False
        except StandIn as violation:
            if not workers or _catches_here_too(planner, plan, violation):
                raise Unsplittable(violation.cause, _LET_IT_RAISE) from None
            may_fork = False
        except Unrepeatable as violation:
            discard()
            _move_cut(planner, plan, violation)
        except PlanViolation as violation:
            if violation.cause == DREW and not workers and planner.suspects_other_threads():
                continue
            # A probe either explains the violation, or raises the sample's own error with its traceback.
            is_new = violation.index is not None and planner.probe(violation.index)
            if is_new and planner.plan().keys() > plan.keys():  # That can happen only once for each site.
                probe_uncut_sites(planner, planner.plan(), options.skip)
                continue
            if violation.error and violation.index is not None and workers:  # The sample loads here.
                may_fork, has_failed = is_new and not has_failed, True
                continue
            attempts += 1
            if is_new and attempts <= _MOST_ATTEMPTS:
                continue
            if violation.error:
                cause_of_error = violation.__cause__
                raise violation.error from None if cause_of_error is violation.error else cause_of_error
            discard()
            if planner.wary:
                fix = MAKE_STORABLE if isinstance(violation, Unstored) else MOVE_RANDOMNESS
                raise Unsplittable(violation.cause, fix) from None
            planner.become_wary()


def _move_cut(planner: Planner, plan: Plan, violation: Unrepeatable) -> None:
    """Make live what gave two results for one sample. Raises Unsplittable if that is the dataset's code."""
    assert violation.index is not None
    planner.probe(violation.index)
    if planner.plan().outline != plan.outline:
        return
    planner.become_wary()
    # To build again under the same cut would only hope that the difference does not show a second time.
    if planner.plan().outline == plan.outline or not _repeats(planner, planner.plan(), violation.index):
        raise Unsplittable(violation.cause, MOVE_RANDOMNESS) from None


def _repeats(planner: Planner, plan: Plan, index: int) -> bool:
    """Return whether many reads of one sample give the same record."""
    if plan.freezes_randomness:
        return True
    reads = min(_MOST_REPEATS, 2 + int(_REPEAT_SECONDS / planner.seconds_per_record))
    capture = Capture(planner.sites, plan, planner.monitor, careful=True)
    with ignoring_errors("reading a sample over and over"), planner.monitor.fork_rng(0):
        first = capture.exact(index, planner.files)
        return all(capture.exact(index, planner.files) == first for _ in range(reads))
    return False


def _catches_here_too(planner: Planner, plan: Plan, violation: StandIn) -> bool:
    """Return whether this process meets the error that a worker met."""
    assert violation.index is not None
    reader = RecordReader(planner.sites, planner.monitor, plan, 0, False, [violation.index])
    try:
        with planner.monitor.fork_rng(0):
            list(reader.records([violation.index], planner.files))
    except PlanViolation:
        return True
    return False


def _skipped_in_vain(planner: Planner, built: BuildResult) -> bool:
    """Return whether a sample that workers could not read loads here, where its connection is."""
    for position in spread(len(built.skipped), _SKIPS_RETRIED):
        with ignoring_errors("reading a skipped sample again"):
            recompute(planner, built.plan, built.skipped[position].index)
            return True
    return False


def _rechecked(planner: Planner, built: BuildResult, workers: int, skip: bool) -> BuildResult:
    """Retry skipped samples, and recheck as much of a partial cache as of a whole. Raises PlanViolation."""
    if workers and _skipped_in_vain(planner, built):
        raise NeedsThisProcess(None, "its workers cannot read every sample")
    if not built.end or runs_only_trusted_code(planner.sites, built.plan):
        return built
    done = {index for index in to_recheck(len(planner.sites.dataset)) if index < built.end}
    wanted = to_recheck(built.end)
    if (missing := len(wanted) - len(done)) > 0:
        indices = random.Random(0).sample([index for index in wanted if index not in done], missing)
        reader = RecordReader(planner.sites, planner.monitor, built.plan, workers, skip, indices)
        spans = (indices[start : start + _SPAN] for start in range(0, len(indices), _SPAN))
        list(reader.run(lambda span: sum(1 for _ in reader.records(span, None)), spans))
    return built


class WorkerPolicy(NamedTuple):
    """The facts that decide how many processes make records."""

    seconds_per_record: float
    #: False if the samples have a local class, which workers could not send back, or the dataset has a handle
    #: that they would share, or a batched step needs the GPU.
    portable: bool

    @classmethod
    def of(cls, planner: Planner) -> "WorkerPolicy":
        with ignoring_errors("finding out whether workers can read the dataset"):
            if cached_batched_steps(planner.plan()) and build_device().type != "cpu":
                logger.debug("Building without workers, which could not use the GPU")
                return cls(planner.seconds_per_record, False)
            if (handle := first_handle(planner.sites.parts)) is not None:
                logger.debug("Building without workers, which would share a %s", type(handle).__name__)
                return cls(planner.seconds_per_record, False)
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
    reader = RecordReader(planner.sites, planner.monitor, plan, 0, skip, rechecked=())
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
    if planner.unstorable and UNSTORED.schema in store.schemas:
        schema_ids = store.schema_ids(np.arange(len(origins_of(planner, built))))
        if np.mean(schema_ids == list(store.schemas).index(UNSTORED.schema)) > _MOST_UNSTORED:
            raise planner.unstorable
    proved = probed_calls(planner)
    numbered = ((n, calls_of(schema)) for n, schema in enumerate(store.schemas) if schema != UNSTORED.schema)
    unproved = {calls: n for n, calls in numbered if calls not in proved}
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
