"""Finds a plan from a few probed samples, and proves it against the dataset itself."""

import statistics
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import CacheError
from ..naming import name_sample, sample_error
from ..store.encode import Unstorable
from ..store.layout import Record
from .capture import Capture, CutFails
from .cutting import Evidence, decide
from .detect import Watch, holds_stochastic
from .plan import Plan, Unsplittable, is_tangled
from .proof import Proof
from .sites import Sites
from .survey import Survey, Trial, trial_seed

MOVE_RANDOMNESS = (
    "Move everything random into the dataset's `transform`, or into CachedDataset's `transform=`."
)
_MOVE_CODE = "Move that code into the transform, and return the transform's result as it is."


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
        self._trials: dict[int, tuple[Trial, Trial]] = {}
        self._needed: set[int] = set()
        self._seconds: list[float] = []

    @property
    def seconds_per_record(self) -> float:
        return max(statistics.fmean(self._seconds or [0]), 1e-6)

    def probe(self, index: int) -> bool:
        """Adds a sample to the evidence. Returns False if it was there already."""
        if index in self._trials:
            return False
        pair = (
            self._survey.trial(index, trial_seed(index, 0)),
            self._survey.trial(index, trial_seed(index, 1), True),
        )
        if any(trial.inline_draws for trial in pair):
            cause = f"its own code draws random numbers, or reseeds a generator (seen on sample {index})"
            raise Unsplittable(cause, MOVE_RANDOMNESS)
        self._trials[index] = pair
        return True

    def plan(self) -> Plan:
        """Raises Unsplittable, or CacheError if a probe cannot be stored."""
        while True:
            plan = self._cut()
            try:
                capture = Capture(self.sites, plan, self.watch, careful=True)
                self._seconds.clear()
                self.records = {index: self._record(capture, index) for index in self._trials}
                break
            except CutFails as failure:
                if failure.site is None or failure.site in self._needed:
                    raise Unsplittable(str(failure), _MOVE_CODE) from None
                self._needed.add(failure.site)
        steps = [step.function for cut in plan.values() for step in cut.steps]
        if holds_stochastic(self.sites.dataset, ignoring=[*self.sites.transforms, *steps]):
            raise Unsplittable("its own code calls something marked stochastic", MOVE_RANDOMNESS)
        if not any(cut.frozen for cut in plan.values()):  # Those change the results, at the user's wish.
            Proof(self.sites, self.watch, self._survey, plan).check(self._trials, self.records, self.wary)
            self._check_next_epoch(plan)
        return self._with_tangles(plan)

    def _check_next_epoch(self, plan: Plan) -> None:
        """A generator seeded from the index and `self.epoch` looks deterministic, and would be frozen."""
        if later := self.sites.in_next_epoch():
            capture = Capture(later, plan, self.watch, careful=True)
            with suppress(CutFails, CacheError):
                if all(self._record(capture, index) == record for index, record in self.records.items()):
                    return
            raise Unsplittable("its samples depend on an epoch counter", MOVE_RANDOMNESS)

    def _cut(self) -> Plan:
        evidence: dict[int, Evidence] = {}
        for one, other in self._trials.values():
            for call in (*one.calls, *other.calls):
                evidence.setdefault(call.site, Evidence([], [])).calls.append(call)
            for first, second in zip(one.calls, other.calls, strict=False):
                if (first.site, first.joint) == (second.site, second.joint):
                    evidence[first.site].pairs.append((first, second))
        plan: Plan = {}
        for site, seen in evidence.items():
            name = self.sites.names[site]
            if len({call.joint for call in seen.calls}) > 1:
                cause = f"it calls `{name}` both with one argument and with several"
                raise Unsplittable(cause, "Keep a separate transform for each kind of call.")
            late = any(call.follows in plan and plan[call.follows].live for call in seen.calls)
            steps = self._survey.steps(site, seen.calls[0].joint)
            plan[site] = decide(name, steps, seen, needed=site in self._needed, wary=self.wary, late=late)
        return plan

    def _record(self, capture: Capture, index: int) -> Record:
        with self.watch.borrowed(trial_seed(index, 2)):
            try:
                start = time.perf_counter()
                record = capture.record(index)
                self._seconds.append(time.perf_counter() - start)
                return record
            except CutFails:
                raise
            except Unstorable as error:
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
