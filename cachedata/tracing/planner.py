"""Finds a plan from a few probed samples, and proves it against the dataset itself."""

import statistics
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any, TypeVar

from ..introspect.code_checks import READING, edited, loaded, run_on, running, stored, unwatchable_read
from ..introspect.contention import others_may_draw
from ..introspect.naming import name_sample, sample_error
from ..introspect.objects import attributes, names_attribute, reachable
from ..introspect.randomness import RNGMonitor, holds_stochastic, reads_worker_seed
from ..records.encode import Unstorable
from ..records.layout import Record
from ..runtime.log import ignoring_errors
from ..transforms.adapters import unwrapped
from ..transforms.batched import as_batched
from ..transforms.registry import is_trusted
from ..transforms.steps import steps_of
from .capture import Capture, CutFails
from .counters import WINDINGS, Counters
from .cutting import Evidence, decide, would_cache_work
from .downscale import labels_or_point, refusal
from .fallbacks import Fallbacks
from .lines import drawing_line
from .pixels import sized_already
from .plan import Cut, Plan, Unsplittable, UnstorableSample
from .proof import Proof
from .shortfalls import MAKE_STORABLE, cannot_store, shortfall
from .sites import FileWatcher, Sites
from .tracer import Trace, Tracer, trace_seed
from .whole_samples import with_batchability

_OR_ONLY = 'Or cache just its loading method, with CachedDataset(dataset, only="its_name").'
MOVE_RANDOMNESS = (
    f"Move everything random into the dataset's `transform`, or into CachedDataset's `transform=`. {_OR_ONLY}"
)
_MOVE_CODE = f"Move that code into the transform, and return the transform's result as it is. {_OR_ONLY}"
_READ_EARLIER = "Do that in `__init__`, and keep the result in an attribute."
#: For how many seconds other threads are given the chance to draw: at the start, and before any blame.
_BRIEFLY, _AT_LENGTH = 0.02, 0.3
#: So many samples are searched for another number of boxes.
_MOST_COUNTED = 256

T = TypeVar("T")


class _LookAgain(Exception):
    """What a probe showed may have been another thread's doing."""


class Planner:
    """The maker of plans. It leaves the dataset, its memory and every known generator as they were."""

    def __init__(
        self, dataset: Any, short_side: int | None = None, in_memory: bool = False, quality: int | None = None
    ) -> None:
        self.sites = Sites(dataset)
        self.sites.quality = quality
        self.sites.in_memory = in_memory and short_side is None  # Nothing can scale what an object holds.
        self._short_side = short_side
        self.monitor = RNGMonitor([dataset, *self.sites.transforms])
        if others_may_draw(dataset):
            self.monitor.listen(_BRIEFLY)
        self._has_listened = False
        self._wary = False
        #: The probes' records under the latest plan.
        self.records: dict[int, Record] = {}
        self._tracer = Tracer(self.sites, self.monitor)
        self._fallbacks = Fallbacks(self.sites)
        #: The samples that have been probed.
        self.probes: list[int] = []
        self._traces: dict[int, tuple[Trace, Trace]] = {}
        #: The probe at hand, and those for which the sites had to be chosen anew.
        self._current: int | None = None
        self._essential: set[int] = set()
        self._needed: set[int] = set()
        self._adopted: set[int] = set()
        self._seconds: list[float] = []
        self._latest: tuple[dict[str, Any], Plan] | None = None
        self._step_counters: dict[tuple[int, int], Counters] = {}
        #: The steps whose results depend on a counter, by site and position.
        self._counting: set[tuple[int, int]] = set()
        #: The one probe that could not be stored and is left out, with the reason.
        self._left_out: tuple[int, UnstorableSample] | None = None
        self._may_leave_out = self.sites.in_memory and len(dataset) > 1

    def _find_step_counters(self) -> None:
        self._step_counters = {
            (site, position): Counters([unwrapped(step.function)], lengths=True)
            for site in set(self.sites.in_use) - self.sites.traced_into
            for position, step in enumerate(steps_of(self.sites.transforms[site]))
            if not is_trusted(step.function)
        }

    def _transforms_and_steps(self) -> list[Any]:
        return [*self._in_use(), *(unwrapped(s.function) for each in self._in_use() for s in steps_of(each))]

    def _in_use(self) -> list[Any]:
        return [self.sites.transforms[site] for site in self.sites.in_use]

    @property
    def wary(self) -> bool:
        """Whether a build has met randomness that no probe reproduces."""
        return self._wary

    def become_wary(self) -> None:
        self._wary = True

    def suspects_other_threads(self) -> bool:
        """Return whether a draw that was seen may be another thread's, and so is worth a second look."""
        if self._has_listened or not others_may_draw(self.sites.dataset):
            return False
        self._has_listened = True
        if self.monitor.listen(_AT_LENGTH):
            self._traces, self._latest = {}, None
        self.sites.release()  # What draws only on first use has to do so again.
        return True

    @property
    def warning(self) -> str | None:
        """What the latest plan leaves to each epoch against expectation, if anything."""
        if self.unstorable:
            return f"Some samples are computed in each epoch: {self.unstorable}. {MAKE_STORABLE}"
        return shortfall(self._latest[1], self.records.values()) if self._latest else None

    @property
    def unstorable(self) -> UnstorableSample | None:
        """Why some samples are left out of the cache, if any are."""
        return self._left_out[1] if self._left_out else None

    def stop_tracing_into(self) -> None:
        """Treat every callable that holds transforms as one step."""
        self.sites.choose(self.sites.insides, wide=False)

    @property
    def files(self) -> FileWatcher | None:
        return self._tracer.files

    @contextmanager
    def watching(self, files: FileWatcher) -> Iterator[None]:
        """Pass `files` to the planner's reads within the block."""
        outer, self._tracer.files = self.files, files
        try:
            yield
        finally:
            self._tracer.files = outer

    @property
    def seconds_per_record(self) -> float:
        return max(statistics.fmean(self._seconds or [0]), 1e-6)

    def hints(self, probes: list[int]) -> dict[str, Any]:
        """Return what another planner needs to reach the same plan, as JSON."""
        return {"probes": probes, "needed": sorted(self._needed), "wary": self.wary}

    def adopt(self, hints: dict[str, Any]) -> bool:
        """Take over another planner's hints, but for the probes. Return whether any were new."""
        before = self.hints([])
        self._adopted.update(hints["needed"])
        self._needed |= self._adopted
        self._wary |= hints["wary"]
        return self.hints([]) != before

    def essential_probes(self) -> list[int]:
        """Return a few probes that lead to the same cuts as all of them do."""
        kept, wanted = self.probes, self._cut(self.probes).outline
        for index in reversed(self.probes):
            fewer = [other for other in kept if other != index]
            if fewer and index not in self._essential and self._cut(fewer).outline == wanted:
                kept = fewer
        return kept

    def keep_probes(self) -> None:
        """Make all probes essential. Those of a partial cache vouch for samples that it does not hold."""
        self._essential.update(self.probes)

    def close(self) -> None:
        self.sites.release()

    def probe(self, index: int) -> bool:
        """Add a sample to the evidence. Return False if it was there already."""
        if index in self.probes or self._is_left_out(index):
            return False
        self._settled(lambda: None if self._is_left_out(index) else self._probe(index))
        if index not in self.probes and not self._is_left_out(index):
            self.probes = [*self.probes, index]
        return True

    def _is_left_out(self, index: int) -> bool:
        return self._left_out is not None and self._left_out[0] == index

    def plan(self) -> Plan:
        """Return the proved plan. Raises Unsplittable, or CacheError if a probe fails."""
        # A build on disk asks twice: to look for a cache, and to make one.
        if self._latest is None or self._latest[0] != self.hints(self.probes):
            plan = self._settled(self._plan)
            self._latest = self.hints(self.probes), plan
        return self._latest[1]

    def _settled(self, action: Callable[[], T]) -> T:
        """Run `action`, with another choice of sites each time that it finds no safe cut."""
        while True:
            try:
                if self.wary and self.sites.traced_into:
                    raise Unsplittable("the build saw randomness that no probe shows", MOVE_RANDOMNESS)
                for index in self.probes:
                    if index not in self._traces:
                        self._probe(index)
                return action()
            except _LookAgain:
                continue
            except UnstorableSample as reason:
                if self._leave_out(reason):
                    continue
                self._fallbacks.after(self._take_back() or reason)
            except Unsplittable as reason:
                self._fallbacks.after(reason)
            self._essential.update(self.probes if self._current is None else [self._current])
            self._traces, self._needed, self._latest = {}, set(self._adopted), None

    def _leave_out(self, reason: UnstorableSample) -> bool:
        """Go on without the probe at hand. A second one shows that such samples are not rare."""
        index, may, self._may_leave_out = self._current, self._may_leave_out, False
        if index is None or not may:
            return False
        self._left_out, self.sites.leaves_out, self._latest = (index, reason), True, None
        self.probes = [other for other in self.probes if other != index]
        self._traces.pop(index, None)
        return True

    def _take_back(self) -> UnstorableSample | None:
        if (left_out := self._left_out) is None:
            return None
        self._left_out, self.sites.leaves_out, self.probes = None, False, [left_out[0], *self.probes]
        return left_out[1]

    def _probe(self, index: int) -> None:
        self._current = index
        first = self._tracer.trace(index, trace_seed(index, 0))
        # The very first read may have made generators.
        if not self._traces and self.monitor.extend([*self.sites.holders, *self._in_use()]):
            first = self._tracer.trace(index, trace_seed(index, 0))
        if not self._traces:
            self._find_step_counters()
        if self.sites.counters is None or not self._traces:
            self.sites.counters = Counters(self.sites.holders, ignoring=self._transforms_and_steps())
        counters = self.sites.counters, *self._step_counters.values()
        for counter in counters:
            counter.note()
        pair = first, self._tracer.trace(index, trace_seed(index, 1), entropy=True)
        for counter in counters:
            counter.compare()
        drawers = [*pair[0].inline_draws, *pair[1].inline_draws]
        if drawers or pair[0].torch_draws != pair[1].torch_draws:
            if self.suspects_other_threads():
                raise _LookAgain
            final = not self.sites.traced_into and not self.sites.wide  # No other reason is ever shown.
            seed = trace_seed(index, 0 if pair[0].inline_draws else 1)
            line = final and drawing_line(self.sites, self.monitor, index, seed)
            where = f"{line}, for sample {index}" if line else f"seen on sample {index}"
            cause = f"its own code draws random numbers, or reseeds a generator ({where})"
            raise Unsplittable(cause, MOVE_RANDOMNESS, drawers[0] if drawers else None)
        for site in self.sites.traced_into:
            if next(self.sites.working(site).changes(), None):
                raise Unsplittable(f"`{self.sites.names[site]}` keeps state", _MOVE_CODE, site)
        for holder, name in self.sites.working().changes():
            if any(names_attribute(transform, holder, name) for transform in self._in_use()):
                raise Unsplittable(f"it sets `{name}` for a transform to read", "Pass that as an argument.")
        self._traces.setdefault(index, pair)

    def _plan(self) -> Plan:
        if self.sites.counters is None and self._traces:  # The working copy is new.
            self._probe(next(iter(self._traces)))
        while True:
            plan = self._cut(self.probes)
            capture = Capture(self.sites, plan, self.monitor, careful=True)
            try:
                self._seconds.clear()
                self.records = {index: self._record(capture, index) for index in self._traces}
                if any(trace.edited_in_place for pair in self._traces.values() for trace in pair):
                    with self.monitor.fork_rng(0):
                        capture.check_arguments_unread(next(iter(self._traces)), self.files)
            except CutFails as failure:
                if failure.site is None or failure.site in self._needed:
                    raise Unsplittable(str(failure), _MOVE_CODE, failure.inside) from None
                self._needed.add(failure.site)
                continue
            cached = {(site, position) for site, cut in plan.items() for position in range(cut.at)}
            unknown = [key for key in self._step_counters if key in cached and key not in self._counting]
            counting = {key for key in unknown if self._counts(capture, self._step_counters[key])}
            if not counting:
                break
            self._counting |= counting
        self._current = None
        self.sites.slowest = max(self._seconds, default=0.0)
        if self.sites.counters and self._counts(capture, self.sites.counters):
            cause = "a sample differs from one read to the next, by an epoch counter or a count of reads"
            raise Unsplittable(cause, MOVE_RANDOMNESS)
        for site in (None, *self.sites.traced_into):
            code = self.sites.dataset if site is None else self.sites.insides[site][0]
            others = [t for t in self._transforms_and_steps() if t is not code]
            if holds_stochastic(code, others):
                raise Unsplittable("its own code calls something marked stochastic", MOVE_RANDOMNESS, site)
            if reads_worker_seed(codes := running([code], READING, others)):
                raise Unsplittable("its own code reads the worker's seed", MOVE_RANDOMNESS, site)
            if read := unwatchable_read(codes):
                raise Unsplittable(f"its own code {read}", _READ_EARLIER, site)
        self._check_steps_leave_nothing(plan)
        self._check_reads_leave_nothing(plan)
        if not plan.freezes_randomness:
            proof = Proof(self.sites, self.monitor, self._tracer, plan)
            proof.check(self._traces, self.records, self.wary or bool(self._counting))
        self.sites.short_side = None if sized_already(plan) else self._short_side
        scaled = {index: capture.scaled(record, index) for index, record in self.records.items()}
        if self.sites.short_side and scaled != self.records:
            self._check_labels_are_no_points(capture, plan, self.sites.short_side)
        self.records = scaled
        return with_batchability(plan, scaled.values())

    def _check_steps_leave_nothing(self, plan: Plan) -> None:
        """Refuse steps that set what the dataset reads: they write to it, and not to the working copy."""
        steps = [step for step in plan.steps if not is_trusted(step.function)]
        holders = {id(holder): holder for holder, _ in self.sites.working().pairs}
        for step in steps:
            for holder in (holders[id(thing)] for thing in reachable(step.function) if id(thing) in holders):
                reading = running([holder], READING, self._transforms_and_steps())
                if names := stored(run_on(holder, step.function)) & loaded(reading):
                    cause = f"it reads `{min(names)}`, which the step `{step.name}` sets"
                    raise Unsplittable(cause, "Make the step return that with its result.")

    def _check_reads_leave_nothing(self, plan: Plan) -> None:
        """Refuse live steps that read what the dataset fills, such as a mosaic's buffer of recent images."""
        if not (steps := [step for step in plan.live if not is_trusted(step.function)]):
            return
        for holder, _ in self.sites.working().pairs:
            names = edited(running([holder], READING, self._transforms_and_steps()))
            filled = {
                n: v for n, v in attributes(holder).items() if n in names and issubclass(type(v), Collection)
            }
            for step in steps if filled else ():
                read, held = (
                    loaded(run_on(holder, step.function)),
                    set(map(id, reachable(step.function, [holder]))),
                )
                if name := next((name for name in filled if name in read or id(filled[name]) in held), None):
                    cause = f"it changes `{name}`, which the step `{step.name}` reads"
                    raise Unsplittable(cause, "Pass that as an argument.")

    def unproved_plan(self) -> Plan:
        """Return the plan that the probes suggest, for a caller who will cache nothing."""
        return self._settled(lambda: self._cut(self.probes))

    def _counts(self, capture: Capture, counters: Counters) -> bool:
        """Return whether what is cached depends on one of `counters`."""
        if not counters:
            return False
        with ignoring_errors("reading a probe with its counters advanced"):  # An error shows that it does.
            for (index, record), winding in zip(cycle(self.records.items()), WINDINGS, strict=False):
                with counters.wound_forward(*winding), self.monitor.fork_rng(index):
                    before = self.monitor.snapshot()
                    if capture.exact(index, self.files) != record or self.monitor.snapshot() != before:
                        return True
            return False
        return True

    def _cut(self, probes: list[int]) -> Plan:
        evidence: dict[int, Evidence] = {}
        for one, other in (self._traces[index] for index in probes):
            for call in (*one.calls, *other.calls):
                evidence.setdefault(call.site, Evidence([], [])).calls.append(call)
            for first, second in zip(one.calls, other.calls, strict=False):
                if (first.site, first.joint) == (second.site, second.joint):
                    evidence[first.site].pairs.append((first, second))
        for site, seen in evidence.items():
            if len({call.joint for call in seen.calls}) > 1:
                cause = f"it calls `{self.sites.names[site]}` both with one argument and with several"
                raise Unsplittable(cause, "Keep a separate transform for each kind of call.")
            evidence[site] = seen._replace(counting={position for s, position in self._counting if s == site})
        order = _upstream_first(evidence)
        steps = {site: steps_of(self.sites.transforms[site], evidence[site].calls[0].joint) for site in order}
        follows = {site: {s for call in evidence[site].calls for s in call.follows} for site in order}
        needed = set(self._needed)
        # To put ToTensor off is not worth it if that keeps real work further on from being cached.
        if self.sites.traced_into or any(as_batched(s.function) for each in steps.values() for s in each):
            for site in reversed(order):
                if site in needed or would_cache_work(steps[site], evidence[site], self.wary):
                    needed |= follows[site]
        plan: dict[int, Cut] = {}
        for site in order:
            late = any(s in plan and plan[s].live for s in follows[site])
            name, seen = self.sites.names[site], evidence[site]
            plan[site] = decide(name, steps[site], seen, needed=site in needed, wary=self.wary, late=late)
        return Plan(plan)

    def _record(self, capture: Capture, index: int) -> Record:
        self._current = index
        with self.monitor.fork_rng(trace_seed(index, 2)):
            try:
                start = time.perf_counter()
                record = capture.exact(index, self.files)
                self._seconds.append(time.perf_counter() - start)
                return record
            except CutFails:
                raise
            except Unstorable as error:
                if self.sites.traced_into or self.sites.wide:
                    raise CutFails(f"{error.field} is {error.what}") from None
                cause = cannot_store(error, name_sample(self.sites.dataset, index))
                raise UnstorableSample(cause, MAKE_STORABLE) from None
            except Exception as error:
                step = capture.blame(error)
                if capture.deferred and step is None:  # It loaded before, so a placeholder is the cause.
                    raise capture.uses_result(capture.deferred - 1) from None
                raise sample_error(self.sites.dataset, index, step, error) from error

    def _check_labels_are_no_points(self, capture: Capture, plan: Plan, side: int) -> None:
        """Refuse numbers that are as many as the boxes in every sample, if a point has as many too."""
        names = [labels_or_point(record, plan) for record in self.records.values()]
        count = len(self.sites.dataset)
        for index in range(0, count, count // _MOST_COUNTED + 1):
            if not names or None in names:
                return
            with ignoring_errors("counting a sample's boxes"), self.monitor.fork_rng(0):
                names.append(labels_or_point(capture.exact(index, self.files), plan))
        if None not in names:
            raise refusal(side, f"{names[0]} may be a label for each box, or a position that would not scale")


def _upstream_first(evidence: dict[int, Evidence]) -> list[int]:
    """Order the sites by their first calls, unless one takes the result of a later one."""
    ordered: list[int] = []

    def visit(site: int, path: frozenset[int]) -> None:
        for upstream in sorted({s for call in evidence[site].calls for s in call.follows} - path):
            if upstream not in ordered:
                visit(upstream, path | {upstream})
        if site not in ordered:
            ordered.append(site)

    for site in evidence:
        visit(site, frozenset({site}))
    return ordered
