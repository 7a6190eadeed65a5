"""What a cache was made from: whether that has changed, and whether the records serve a new pipeline too."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from operator import call
from typing import Any, NamedTuple

import numpy as np
from torchvision.datasets.vision import StandardTransform

from ..builder.fingerprint.comparing import differs, is_unequal
from ..builder.fingerprint.hasher import are_alike
from ..builder.fingerprint.state_walk import take_snapshot
from ..builder.options import BuildResult, Options
from ..builder.probing import on_one_thread, probe, probe_these, recompute, stored_record
from ..introspect.objects import Unsearched, own_dict
from ..records.layout import Schema
from ..runtime.log import ignoring_errors
from ..storage.disk import DiskStore
from ..storage.rewrite import SchemaView
from ..tracing.plan import Plan, replay_record
from ..tracing.planner import Planner
from ..tracing.sites import Sites
from ..tracing.transformed_dataset import TransformedDataset, without_added_transform
from ..transforms.adapters import unwrapped
from ..transforms.steps import is_container, steps_of
from .first_use import LazyAttributes, Written, written_by
from .memos import Memos, our_own_reads
from .method_calls import MethodCalls
from .spot_check import Difference, SpotCheck

#: Source files are checked for this share of the time, and at least so many of them in each check.
_FILES_SHARE, _FEWEST_FILES = 0.015, 16
#: Up to this many are all checked each time, whatever that takes.
_FEW_FILES = 256


class Change(NamedTuple):
    """Something that makes the records wrong."""

    name: str
    #: Whether a fingerprint may lack it, so that any earlier cache may seem to fit.
    is_unhashed: bool = False
    #: Set if only recomputing a sample showed it.
    difference: Difference | None = None
    #: Whether it is to a memo, which no other cache could follow either.
    is_to_memo: bool = False


class _Watched(NamedTuple):
    source: Any
    transforms: list[Any]
    #: Those of them that any sample calls.
    called: list[Any]
    #: By name: the cached steps, and the transforms whose own code or settings went into the records.
    stage: list[tuple[str, Any]]
    #: The attributes that reading changes.
    written: list[Written]
    #: The user's dataset, if the source only has its distinct parts.
    whole: Any


class ChangeTracker(Unsearched):
    def __init__(self, planner: Planner, built: BuildResult, whole: Any = None) -> None:
        sites, plan = planner.sites, built.plan
        self._built: BuildResult | None = built
        self._hints = planner.hints(planner.probes)
        self._stage = _stage(sites, plan)
        self._known: Change | None = None
        #: That of a cache on disk.
        self.build_id = built.store.manifest.id if isinstance(built.store, DiskStore) else None
        self.spot_check, self._sources = SpotCheck(planner, built), built.sources
        opened = {site for site in sites.traced_into if not is_container(sites.transforms[site])}
        touched = sites.touched.intersection(sites.in_use)  # The others are of a plan that was given up.
        stage = [(sites.names[site], sites.transforms[site]) for site in sorted(opened | touched)]
        stage += [(step.name, step.function) for cut in plan.values() for step in cut.cached]
        called = [sites.transforms[site] for site in (*plan, *sites.traced_into)]
        in_use = [sites.transforms[site] for site in sites.in_use]
        self._watched = _Watched(sites.dataset, in_use, called, stage, [], whole)
        self._remember()
        if planner.probes:
            self._ignore_counters(planner, plan)

    def _ignore_counters(self, planner: Planner, plan: Plan) -> None:
        """Stop watching what changes when a sample is read once more. The plan is proved not to need it."""

        def read() -> None:
            for index in sorted(ends):
                with ignoring_errors("reading a sample to find counters"), planner.monitor.fork_rng(0):
                    replay_record(recompute(planner, plan, index), plan)

        working = planner.sites.working()
        # In a dataset of several parts, the last sample shows another's.
        ends = {planner.probes[0], max(planner.probes) if len(working.pairs) > 2 else planner.probes[0]}
        with our_own_reads():
            self._watched.written.extend(written_by(read, working))
        self._state.ignore((each.holder, each.name) for each in self._watched.written)
        self._state.ignore_changed()
        self._lazy = LazyAttributes(self._watched.written, self._state, self.spot_check)

    def _remember(self) -> None:
        source, transforms, called, stage, written, whole = self._watched
        names, unused = source.reach() if type(source) is MethodCalls else ((), [])
        ignored: set[tuple[int, Any]] = {(id(holder), name) for holder, name, *_ in (*written, *unused)}
        root = source.dataset if type(source) is TransformedDataset else source
        # What is reached first gives its name to a change, and the user knows nothing of MethodCalls.
        inner = [("dataset", source.dataset)] if type(source) is MethodCalls else []
        roots = [*inner, ("dataset", whole), ("dataset", root), *stage]
        self._state = take_snapshot(roots, transforms, ignored, names)
        self._memos = Memos(self._state)
        self._steps = _steps(called)
        # A batched step is read in this process, and so must not differ from its copy in a worker.
        self._settings = [(step, dict(vars(step))) for step in self._steps if is_torchvisions(step)]
        self._lazy = LazyAttributes(self._watched.written, self._state, self.spot_check)
        self._note_wiring()
        self._files_checked = time.monotonic()

    def _note_wiring(self) -> None:
        lists = [get for transform in self._watched.called for get in _step_lists(transform)]
        self._wiring = [binding.get for binding in self._state.stopped] + lists
        self._wired = [binding.value for binding in self._state.stopped] + [get().copy() for get in lists]

    def reads(self, name: str) -> bool:
        """Return whether the cached stage may read an attribute of this name."""
        return self._state.may_read(name)

    def is_transform(self, value: Any) -> bool:
        return any(value is transform for transform in self._watched.transforms)

    def quick_check(self) -> bool:
        """Return whether a check is called for. This is quick enough for each sample, and sees switches."""
        return bool(
            self._known
            or self.spot_check.difference
            or self._state.quick_check()
            or is_unequal(list(map(call, self._wiring)), self._wired)
        )

    def stale_because(self, strict: bool = True) -> Change | None:
        """Return something that the records were made from and that has changed, or None."""
        if self._known is None and (found := self.spot_check.difference):
            return Change(f"sample {found.sample}", True, found)
        if self._known is None and (names := self._state.changes(strict)):
            return Change(names[0], any(map(self._state.may_be_unhashed, names)))
        if self._known is None and (memo := self._memos.changed()):
            return Change(memo, is_to_memo=True)
        if self._known is None and (name := self._lazy.changed(strict, self._memos)):
            self._known = Change(name)
        return self._known

    def look_further(self, length: int) -> Change | None:
        """Go on with the checks that are too slow to finish at once. `length` is an epoch's."""
        if self._sources is not None:
            seconds = _FILES_SHARE * (time.monotonic() - self._files_checked)
            fewest = _FEW_FILES if len(self._sources) <= _FEW_FILES else _FEWEST_FILES
            file, self._files_checked = self._sources.first_changed(seconds, fewest), time.monotonic()
            if file is not None:
                self._known = Change(file, is_unhashed=True)
                return self._known
        # Two handles look alike whatever they lead to.
        at_once, self._lazy.has_news = self._lazy.has_news, False
        if self.spot_check.run(length, self._state.has_blind_spots, at_once):
            self._memos.note_reads()
        if found := self.spot_check.difference:
            self._known = Change(f"sample {found.sample}", True, found)
        return self._known

    def is_rewired(self, settings: bool = True) -> bool:
        """Return whether a transform was replaced, or has other steps or, with `settings`, other settings."""
        if any(binding.get() is not binding.value for binding in self._state.stopped):
            return True
        if list(map(id, _steps(self._watched.called))) != list(map(id, self._steps)):
            return True
        if is_unequal(list(map(call, self._wiring)), self._wired):  # It was inside a live step.
            self._note_wiring()
        return settings and any(differs(vars(step), before) for step, before in self._settings)

    def reused(self, planner: Planner, options: Options, replaced: Any) -> BuildResult | None:
        """Return the records under a new plan, if only live steps differ. `replaced` was assigned over."""
        old, sites = self._built, planner.sites
        if old is None or self.stale_because() or not self._each_had_one_use(replaced):
            return None
        planner.adopt({**self._hints, "needed": []})
        probe_these(planner, self._hints["probes"], options.skip)
        probe(planner, options.skip, len(self._hints["probes"]))
        plan = planner.plan()
        before = set(map(id, self._watched.transforms))
        new = {site for site in sites.outer if id(sites.transforms[site]) not in before}
        if new - plan.keys() - sites.traced_into or not are_alike(self._stage, _stage(sites, plan)):
            return None
        schemas: dict[Schema, Schema] = {}
        skipped = [entry.index for entry in old.skipped]
        for index, record in planner.records.items():
            if not old.covers(index):
                continue
            stored = stored_record(old.store, index - int(np.searchsorted(skipped, index)))
            if stored._replace(schema=record.schema) != record:
                again = on_one_thread(planner, plan, index)
                if again is None or stored.data != again.data:
                    return None
            if schemas.setdefault(stored.schema, record.schema) != record.schema:
                return None
        if all(schema == other for schema, other in schemas.items()):
            return old._replace(plan=plan, found=True)
        if any(schema not in schemas for schema in old.store.schemas):
            return None
        store = SchemaView(old.store, [schemas[schema] for schema in old.store.schemas])
        return old._replace(plan=plan, store=store, found=True)

    def _each_had_one_use(self, replaced: Any) -> bool:
        """Return whether each replaced transform had one holder: records do not tell two of them apart."""
        own = [binding for binding in self._state.stopped if type(binding.owner) is not StandardTransform]
        uses = Counter(id(binding.value) for binding in own)
        gone = [replaced, *(binding.value for binding in own if binding.get() is not binding.value)]
        return all(uses[id(transform)] <= 1 for transform in gone)

    def set_random_state(self, seed: int) -> None:
        """Do nothing. MONAI's loader looks for this method, and would search every module from here."""

    def __getstate__(self) -> Any:
        """Leave the snapshot out, since the copy of a dataset is watched anew."""
        rewired = Change("the transform") if self.is_rewired(settings=False) else None
        return self._watched, self.spot_check, self._sources, self.build_id, self.stale_because() or rewired

    def __setstate__(self, state: Any) -> None:
        self._watched, self.spot_check, self._sources, self.build_id, self._known = state
        self._built = None
        self._remember()


def _steps(transforms: list[Any]) -> list[Any]:
    return [unwrapped(step.function) for transform in transforms for step in steps_of(transform)]


def _step_lists(transform: Any) -> Iterator[Callable[[], Any]]:
    """Yield a getter for the list of steps in a container, and for those in the containers in it."""
    own = own_dict(transform) or {}
    for name in ("transforms", "_modules"):
        if type(held := own.get(name)) in (list, dict) and held:
            yield partial(own.get, name)
            for step in held.values() if type(held) is dict else held:
                yield from _step_lists(step)


def is_torchvisions(step: Any) -> bool:
    return type(step).__module__.startswith("torchvision.") and hasattr(step, "__dict__")


def _stage(sites: Sites, plan: Plan) -> list[Any]:
    """Return all that goes into the records, other than the dataset."""
    return [
        [(cut.name, [step.function for step in cut.cached]) for _, cut in sorted(plan.items()) if cut.at],
        [sites.working(site).root for site in sorted(sites.traced_into)],
        [sites.transforms[site] for site in sorted(sites.touched)],
        sites.short_side,
        sites.tested_classes(without_added_transform(sites.dataset)),
    ]
