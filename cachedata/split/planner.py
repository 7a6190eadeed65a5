"""Finds a plan from a few probed samples, and proves it against the dataset itself."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from ..errors import CacheError
from ..naming import name_sample, sample_error
from ..store.encode import Unstorable
from ..store.layout import Record
from .capture import Capture, CutFails
from .counters import whole_numbers, wound_forward
from .cutting import Evidence, decide
from .detect import Watch, holds_stochastic
from .fallbacks import Fallbacks
from .plan import Plan, Unsplittable, is_tangled
from .proof import Proof
from .sites import Sites
from .steps import steps_of
from .survey import Survey, Trial, trial_seed

MOVE_RANDOMNESS = (
    "Move everything random into the dataset's `transform`, or into CachedDataset's `transform=`."
)
_MOVE_CODE = "Move that code into the transform, and return the transform's result as it is."

T = TypeVar("T")


class Planner:
    """Probing leaves the dataset, its memory and every generator that can be found as they were."""

    def __init__(self, dataset: Any) -> None:
        self.sites = Sites(dataset)
        self.watch = Watch([dataset, *self.sites.transforms])
        #: Set when the build meets randomness that no probe reproduces.
        self.wary = False
        #: The probes' records under the latest plan.
        self.records: dict[int, Record] = {}
        self._survey = Survey(self.sites, self.watch)
        self._fallbacks = Fallbacks(self.sites)
        #: The samples that have been probed.
        self.probes: list[int] = []
        self._trials: dict[int, tuple[Trial, Trial]] = {}
        #: The probe at hand, and those for which the sites had to be chosen anew.
        self._current: int | None = None
        self._culprits: set[int] = set()
        self._needed: set[int] = set()
        self._adopted: set[int] = set()
        self._seconds: list[float] = []
        self._note_counters()

    def _note_counters(self) -> None:
        self._steps = [step.function for transform in self._in_use() for step in steps_of(transform)]
        self._step_numbers = whole_numbers(self._steps)
        self._holder_numbers = whole_numbers(self.sites.holders)

    def _in_use(self) -> list[Any]:
        return [self.sites.transforms[site] for site in self.sites.in_use]

    @property
    def seconds_per_record(self) -> float:
        return max(statistics.fmean(self._seconds or [0]), 1e-6)

    def hints(self, probes: list[int]) -> dict[str, Any]:
        """What another planner needs to come to the same plan, as JSON."""
        return {"probes": probes, "needed": sorted(self._needed), "wary": self.wary}

    def adopt(self, hints: dict[str, Any]) -> bool:
        """Takes over all but the probes. Returns whether that was news."""
        before = self.hints([])
        self._adopted.update(hints["needed"])
        self._needed |= self._adopted
        self.wary |= hints["wary"]
        return self.hints([]) != before

    def witnesses(self) -> list[int]:
        """A few probes that lead to the same cuts as all of them do."""

        def outline(probes: list[int]) -> Any:
            return {site: (cut.at, cut.joint, cut.frozen) for site, cut in self._cut(probes).items()}

        kept, wanted = self.probes, outline(self.probes)
        for index in reversed(self.probes):
            fewer = [other for other in kept if other != index]
            if fewer and index not in self._culprits and outline(fewer) == wanted:
                kept = fewer
        return kept

    def close(self) -> None:
        self.sites.release()

    def probe(self, index: int) -> bool:
        """Adds a sample to the evidence. Returns False if it was there already."""
        if index in self.probes:
            return False
        self._settled(lambda: self._probe(index))
        self.probes = [*self.probes, index]
        return True

    def plan(self) -> Plan:
        """Raises Unsplittable, or CacheError if a probe cannot be stored."""
        return self._settled(self._plan)

    def _settled(self, action: Callable[[], T]) -> T:
        """Does `action`, with another choice of sites each time that it finds no safe cut."""
        while True:
            try:
                if self.wary and self.sites.seen_through:
                    raise Unsplittable("the build saw randomness that no probe shows", MOVE_RANDOMNESS)
                for index in self.probes:
                    if index not in self._trials:
                        self._probe(index)
                return action()
            except Unsplittable as reason:
                self._fallbacks.after(reason)
            self._culprits.update(self.probes if self._current is None else [self._current])
            self._trials, self._needed = {}, set(self._adopted)
            self._note_counters()

    def _probe(self, index: int) -> None:
        self._current = index
        first = self._survey.trial(index, trial_seed(index, 0))
        # The very first read may have made generators.
        if not self._trials and self.watch.extend([*self.sites.holders, *self._in_use()]):
            first = self._survey.trial(index, trial_seed(index, 0))
        pair = first, self._survey.trial(index, trial_seed(index, 1), trace=True)
        for inside in (*pair[0].inline_draws, *pair[1].inline_draws):
            cause = f"its own code draws random numbers, or reseeds a generator (seen on sample {index})"
            raise Unsplittable(cause, MOVE_RANDOMNESS, inside)
        for site in self.sites.seen_through:
            if next(self.sites.working(site).changes(), None):
                raise Unsplittable(f"`{self.sites.names[site]}` keeps state", _MOVE_CODE, site)
        self._trials[index] = pair

    def _plan(self) -> Plan:
        while True:
            plan = self._cut(self.probes)
            capture = Capture(self.sites, plan, self.watch, careful=True)
            try:
                self._seconds.clear()
                self.records = {index: self._record(capture, index) for index in self._trials}
                if any(trial.edited_in_place for pair in self._trials.values() for trial in pair):
                    with self.watch.borrowed(0):
                        capture.check_arguments_unread(next(iter(self._trials)))
            except CutFails as failure:
                if failure.site is None or failure.site in self._needed:
                    raise Unsplittable(str(failure), _MOVE_CODE, failure.inside) from None
                self._needed.add(failure.site)
                continue
            if self.wary or not self._counts(capture, self._steps, self._step_numbers):
                break
            self.wary = True
        self._current = None
        if self._counts(capture, self.sites.holders, self._holder_numbers):
            raise Unsplittable("its samples depend on an epoch counter, or a count of reads", MOVE_RANDOMNESS)
        for site in (None, *self.sites.seen_through):
            code = self.sites.dataset if site is None else self.sites.insides[site][0]
            if holds_stochastic(code, [t for t in (*self._in_use(), *self._steps) if t is not code]):
                raise Unsplittable("its own code calls something marked stochastic", MOVE_RANDOMNESS, site)
        if not any(cut.frozen for cut in plan.values()):  # Those change the results, at the user's wish.
            Proof(self.sites, self.watch, self._survey, plan).check(self._trials, self.records, self.wary)
        return self._with_tangles(plan)

    def unproved_plan(self) -> Plan:
        """From the probes as they ran, for a caller who will cache nothing."""
        return self._settled(lambda: self._cut(self.probes))

    def _counts(self, capture: Capture, things: list[Any], earlier: dict[tuple[int, str], Any]) -> bool:
        """Whether what is cached depends on a counter that one of `things` keeps."""
        for (index, record), by in zip(self.records.items(), (1_000_003, 1, 101), strict=False):
            with wound_forward(things, earlier, by) as any_counter, self.watch.borrowed(index):
                if not any_counter:
                    break
                before = self.watch.snapshot()
                try:
                    if capture.record(index) != record or self.watch.snapshot() != before:
                        return True
                except Exception:
                    return True
        return False

    def _cut(self, probes: list[int]) -> Plan:
        evidence: dict[int, Evidence] = {}
        for one, other in (self._trials[index] for index in probes):
            for call in (*one.calls, *other.calls):
                evidence.setdefault(call.site, Evidence([], [])).calls.append(call)
            for first, second in zip(one.calls, other.calls, strict=False):
                if (first.site, first.joint) == (second.site, second.joint):
                    evidence[first.site].pairs.append((first, second))
        plan: Plan = {}
        for site in _upstream_first(evidence):
            name, seen = self.sites.names[site], evidence[site]
            if len({call.joint for call in seen.calls}) > 1:
                cause = f"it calls `{name}` both with one argument and with several"
                raise Unsplittable(cause, "Keep a separate transform for each kind of call.")
            late = any(s in plan and plan[s].live for call in seen.calls for s in call.follows)
            steps = self._survey.steps(site, seen.calls[0].joint)
            plan[site] = decide(name, steps, seen, needed=site in self._needed, wary=self.wary, late=late)
        return plan

    def _record(self, capture: Capture, index: int) -> Record:
        self._current = index
        with self.watch.borrowed(trial_seed(index, 2)):
            try:
                start = time.perf_counter()
                record = capture.record(index)
                self._seconds.append(time.perf_counter() - start)
                return record
            except CutFails:
                raise
            except Unstorable as error:
                if self.sites.seen_through or self.sites.wide:
                    raise CutFails(f"{error.field} is {error.what}") from None
                raise CacheError(
                    f"{name_sample(self.sites.dataset, index)} cannot be cached: "
                    f"{error.field} is {error.what}.\n"
                    "Use tensors, arrays, PIL images, numbers, strings, bytes, or tuples, lists, dicts and "
                    "dataclasses of those."
                ) from None
            except Exception as error:
                step = capture.blame(error)
                if capture.deferred and step is None:  # It loaded before, so a placeholder is the cause.
                    raise capture.uses_result(capture.deferred - 1) from None
                raise sample_error(self.sites.dataset, index, step, error) from error

    def _with_tangles(self, plan: Plan) -> Plan:
        if not any(is_tangled(record.form, plan) for record in self.records.values()):
            return plan
        why = "the sample's parts share an object, or a joint call"
        return {
            site: replace(cut, obstacles=tuple(obstacle or why for obstacle in cut.obstacles))
            for site, cut in plan.items()
        }


def _upstream_first(evidence: dict[int, Evidence]) -> list[int]:
    """In the order of their first calls, unless one takes the result of a later one."""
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
