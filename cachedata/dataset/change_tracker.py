"""What a cache was made from: whether that has changed, and whether the records serve a new pipeline too."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from torchvision.datasets.vision import StandardTransform

from ..builder.fingerprint.hasher import ObjectHasher
from ..builder.fingerprint.snapshot import StateSnapshot, differs
from ..builder.options import BuildResult, Options
from ..builder.probing import on_one_thread, probe, probe_these, recompute, stored_record
from ..introspect.objects import attributes
from ..records.layout import Schema
from ..runtime.log import ignoring_errors
from ..storage.rewrite import SchemaView
from ..tracing.plan import Plan, replay_record
from ..tracing.planner import Planner
from ..tracing.sites import Sites
from ..tracing.transformed_dataset import TransformedDataset
from ..transforms.adapters import unwrapped
from ..transforms.steps import is_container, steps_of
from .method_calls import MethodCalls


class _Watched(NamedTuple):
    source: Any
    transforms: list[Any]
    #: Those of them that any sample calls.
    called: list[Any]
    #: By name: the cached steps, and the transforms whose own code or settings went into the records.
    stage: list[tuple[str, Any]]
    #: The attributes that reading changes, with their holders.
    scratch: list[tuple[Any, str]]


class ChangeTracker:
    def __init__(self, planner: Planner, built: BuildResult) -> None:
        sites, plan = planner.sites, built.plan
        self._built: BuildResult | None = built
        self._hints = planner.hints(planner.probes)
        self._stage = _stage(sites, plan)
        self._known: str | None = None
        opened = {site for site in sites.traced_into if not is_container(sites.transforms[site])}
        stage = [(sites.names[site], sites.transforms[site]) for site in sorted(opened | sites.touched)]
        stage += [(step.name, step.function) for cut in plan.values() for step in cut.cached]
        called = [sites.transforms[site] for site in (*plan, *sites.traced_into)]
        in_use = [sites.transforms[site] for site in sites.in_use]
        self._watched = _Watched(sites.dataset, in_use, called, stage, [])
        self._remember()
        if planner.probes:
            with ignoring_errors("reading a sample to find counters"), planner.monitor.fork_rng(0):
                replay_record(recompute(planner, plan, planner.probes[0]), plan)
            self._watched.scratch.extend(pair for pair in sites.working().changes() if not _is_data(*pair))
            self._state.forgive(self._watched.scratch)

    def _remember(self) -> None:
        source, transforms, called, stage, scratch = self._watched
        names, unused = source.reach() if type(source) is MethodCalls else ((), [])
        ignored = {(id(holder), name) for holder, name in (*scratch, *unused)}
        root = source.dataset if type(source) is TransformedDataset else source
        # What is reached first gives its name to a change, and the user knows nothing of MethodCalls.
        inner = [("dataset", source.dataset)] if type(source) is MethodCalls else []
        self._state = StateSnapshot([*inner, ("dataset", root), *stage], transforms, ignored, names)
        self._steps = _steps(called)
        # A batched step is read in this process, and so must not differ from its copy in a worker.
        self._settings = [(step, dict(vars(step))) for step in self._steps if _is_torchvisions(step)]

    def reads(self, name: str) -> bool:
        """Return whether the cached stage may read an attribute of this name."""
        return self._state.may_read(name)

    def is_transform(self, value: Any) -> bool:
        return any(value is transform for transform in self._watched.transforms)

    def stale_because(self) -> str | None:
        """Return the name of something that the records were made from and that has changed, or None."""
        return self._known or self._state.change()

    def is_rewired(self) -> bool:
        """Return whether a transform was replaced, or has other steps or settings."""
        return (
            any(binding.get() is not binding.value for binding in self._state.stopped)
            or list(map(id, _steps(self._watched.called))) != list(map(id, self._steps))
            or any(differs(vars(step), settings) for step, settings in self._settings)
        )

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
        if new - plan.keys() - sites.traced_into or not _are_alike(self._stage, _stage(sites, plan)):
            return None
        schemas: dict[Schema, Schema] = {}
        skipped = [entry.index for entry in old.skipped]
        for index, record in planner.records.items():
            if not old.covers(index):
                continue
            stored = stored_record(old.store, index - int(np.searchsorted(skipped, index)))
            if stored.data != record.data:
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

    def __getstate__(self) -> Any:
        """Leave the snapshot out, since the copy of a dataset is watched anew."""
        return self._watched, self.stale_because() or ("the transform" if self.is_rewired() else None)

    def __setstate__(self, state: Any) -> None:
        self._watched, self._known = state
        self._built = None
        self._remember()


def _steps(transforms: list[Any]) -> list[Any]:
    return [unwrapped(step.function) for transform in transforms for step in steps_of(transform)]


def _is_torchvisions(step: Any) -> bool:
    return type(step).__module__.startswith("torchvision.") and hasattr(step, "__dict__")


def _is_data(holder: Any, name: str) -> bool:
    """Return whether the attribute holds data: one look into a defaultdict must not hide later changes."""
    value = attributes(holder).get(name)
    return isinstance(value, np.ndarray) or (isinstance(value, dict) and bool(value))


def _stage(sites: Sites, plan: Plan) -> list[Any]:
    """Return all that goes into the records, other than the dataset."""
    return [
        [(cut.name, [step.function for step in cut.cached]) for _, cut in sorted(plan.items()) if cut.at],
        [sites.working(site).root for site in sorted(sites.traced_into)],
        [sites.transforms[site] for site in sorted(sites.touched)],
        sites.short_side,
    ]


def _are_alike(*stages: list[Any]) -> bool:
    hashers = [ObjectHasher({}) for _ in stages]
    try:
        for hasher, stage in zip(hashers, stages, strict=True):
            hasher.add("stage", stage)
    except RecursionError:
        return False
    return hashers[0].parts == hashers[1].parts
