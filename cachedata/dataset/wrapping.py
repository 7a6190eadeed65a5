"""Ties the split, the build and the store together, and does so again when the dataset changes."""

import gc
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset, get_worker_info

from ..batching.pipeline import Pipeline
from ..builder.build import planning
from ..builder.in_memory import build_in_memory
from ..builder.limited import NothingFits
from ..builder.mix import describe_mix
from ..builder.on_demand import partial_store, release_idle
from ..builder.on_disk import find_or_build
from ..builder.options import BuildResult, Options
from ..builder.probing import probe_these, spread
from ..builder.recorded import build_recorded
from ..errors import CacheError, CacheWarning
from ..introspect.code_checks import catches, running
from ..introspect.objects import reachable
from ..records.layout import Store
from ..runtime import machine
from ..runtime.log import ignoring_errors
from ..runtime.progress import say
from ..storage.disk import DiskStore
from ..storage.local import LocalRoot
from ..storage.urls import Url
from ..tracing.batches import check_batches, reads_batches
from ..tracing.downscale import has_image
from ..tracing.pixels import measured_in_pixels, sized_already
from ..tracing.plan import Plan, Unsplittable
from ..tracing.planner import Planner
from ..tracing.transformed_dataset import TransformedDataset, without_added_transform
from .change_tracker import Change, ChangeTracker
from .check_schedule import CheckSchedule, schedules
from .explanation import (
    explain_cache,
    explain_declined,
    explain_only,
    explain_opened,
    explain_recorded,
    list_skipped,
    with_options,
)
from .method_calls import MethodCachedDataset, calls_of
from .opened import Stored, open_pipeline
from .repeats import RepeatingStore, repeats_in
from .unreadable import declining_if_unreadable

_BATCH_PROBES = 8
#: A cache that served fewer epochs than this, which is about two, was not worth its build.
_WORTHWHILE_EPOCHS = 1.5
#: When one thing has cost this many such builds, with no other between, the dataset runs uncached.
_MOST_WASTED = 4
#: From this size, an old cache in memory is worth a collection.
_LARGE = 32 << 20
_REWIRED = Change("the transform")


class _Thread(threading.local):
    #: Whether it is wrapping or checking a dataset. The caches that it reads meanwhile are left as they are.
    is_busy = False


_thread = _Thread()


def is_busy() -> bool:
    return _thread.is_busy


@contextmanager
def _busy() -> Iterator[None]:
    outer, _thread.is_busy = _thread.is_busy, True
    try:
        yield
    finally:
        _thread.is_busy = outer


class Wrapping:
    """The half of CachedDataset that makes its pipeline. No name is public: those are the dataset's."""

    _options: Options
    _schedule: CheckSchedule
    _share: Callable[..., bool]
    #: The source's indices of the samples, if some were skipped.
    _kept: np.ndarray | None
    #: The time spent on building or finding caches, which a loader's `stats` reports.
    _build_seconds = 0.0
    _only: str | None = None
    #: What the cache was made from. None if there is no cache, or no source.
    _change_tracker: ChangeTracker | None = None
    #: With `only`, the dataset that answers from the cache.
    _loaded: MethodCachedDataset | None = None
    #: Once an assignment has made `_wrapped` a copy: the original, and its attributes when last looked at.
    _original: tuple[Any, dict[str, Any]] | None = None
    #: A change that has yet to get its new pipeline. Making that may fail, and is then tried again.
    _owed: Change | None = None
    #: The changes that ended caches which were not worth their builds, since the last that was.
    _wasted: tuple[str, ...] = ()
    #: How many caches were found to be wrong by recomputing a sample.
    _differences = 0
    #: The ids of the caches on disk that have been used, and of those that do not fit whatever a search says.
    _used: frozenset[str | None] = frozenset()
    _rejected: frozenset[str | None] = frozenset()

    def _wrap(self, dataset: Any, transform: Any, rewired: bool = False, replaced: Any = None) -> None:
        """Make the pipeline. With `rewired`, only transforms have changed. `replaced` was assigned over."""
        _check_transform(transform)
        started = time.perf_counter()
        update_caches_in([dataset, transform], but=self)
        release_idle()
        source: Any = dataset if transform is None else TransformedDataset(dataset, transform)
        try:
            with _busy(), declining_if_unreadable(dataset):
                if type(dataset) is Stored:
                    self._pipeline = open_pipeline(dataset, transform)
                    self._explanation = explain_opened(self._pipeline.plan, self._pipeline.store)
                    self._kept, self._found = None, True
                elif self._only is not None:
                    self._build_only(dataset, transform, self._loaded if rewired else None)
                elif not self._share(dataset, transform):
                    self._build(source, self._options, rewired, replaced)
                    if skipped := self._explanation.skipped:
                        say(*list_skipped(skipped))
        except Unsplittable as reason:
            self._kept, self._found, self._change_tracker, self._loaded = None, False, None, None
            if not self._record(source, str(reason)):
                size = ", at full size" if self._options.short_side else ""
                skips = ", and skips no samples" if self._options.skip else ""
                message = f"{type(dataset).__name__} runs uncached{size}{skips}: {reason}. {reason.fix}"
                warnings.warn(message, CacheWarning, stacklevel=3)
                self._pipeline = Pipeline(source, Plan(), None)
                self._explanation = explain_declined(source, str(reason))
        self._build_seconds += time.perf_counter() - started
        self._aligned: dict[str, Any] = {}
        self._wrapped, self._added, self._source_length = dataset, transform, len(dataset)
        self._owed = None

    def _record(self, source: Any, cause: str) -> bool:
        """Take the recorded route, if the dataset loads anything that it caches."""
        earlier = self._pipeline.recorder if "_pipeline" in vars(self) else None
        with _busy():
            recorded = build_recorded(source, self._options, earlier)
        if recorded is None:
            return False
        name = type(without_added_transform(source)).__name__
        for option in ("short_side", "quality"):
            if value := getattr(self._options, option):
                problem = (
                    f"{option}={value} has no effect: the code of {name} runs in each epoch, since {cause}"
                )
                warnings.warn(f"{problem}. Leave it out.", CacheWarning, stacklevel=4)
        if recorded.refusal:
            lines = f"{name} is cached in memory instead.", *str(recorded.refusal).splitlines()
            warnings.warn(CacheWarning(*lines), stacklevel=4)
        if recorded.report.is_slower:
            say(f"{name} seems slower with its loads cached. Compare the two with `cachedata bench`")
        if skipped := recorded.loads.skipped:
            say(*list_skipped(tuple(skipped)))
            self._kept = np.delete(np.arange(len(source)), [entry.index for entry in skipped])
            source = Subset(source, self._kept.tolist())
        self._pipeline = Pipeline(source, Plan(), None, recorded.recorder)
        self._found = recorded.loads.found
        self._explanation = explain_recorded(recorded, len(source), cause, self._options.max_bytes)
        return True

    def _build(self, source: Any, options: Options, rewired: bool, replaced: Any) -> None:
        kept: np.ndarray | None = None
        dataset = without_added_transform(source)
        # A cache on disk, a budget and a list of skipped samples all count in the dataset's own indices.
        may_share = options.root is None and options.max_bytes is None and not options.skip
        stored = source
        if repeats := repeats_in(dataset) if may_share else None:
            stored = repeats.distinct
            stored = stored if dataset is source else TransformedDataset(stored, source.transform)
        with planning(stored, options.short_side, options.root is None, options.quality) as planner:
            if reads_batches(stored):
                check_batches(planner.sites, planner.monitor, spread(len(stored), _BATCH_PROBES))
            built = None
            if rewired and options.root is None and self._change_tracker:
                built = self._change_tracker.reused(planner, options, replaced)
            built = built or self._build_anew(planner, options)
            self._change_tracker = ChangeTracker(planner, built, dataset if repeats else None)
        if repeats and built.end is not None:  # It has set itself a budget.
            options, self._change_tracker = replace(options, max_bytes=built.fitted), None
            del built
            return self._build(source, options, False, None)
        if line := describe_mix(planner, built, options):
            say(line)
        store: Store = built.store if built.end is None else partial_store(planner, built, options)
        if repeats:
            store = RepeatingStore(store, repeats.places)
        if options.short_side and (message := _about_short_side(planner, built, options.short_side)):
            warnings.warn(message, CacheWarning, stacklevel=4)
        if built.skipped:
            kept = np.delete(np.arange(len(source)), [entry.index for entry in built.skipped])
            source = Subset(source, kept)  # type: ignore[arg-type]
        self._pipeline = Pipeline(source, built.plan, store)
        explanation = explain_cache(built.plan, len(source), store, built.skipped)
        self._explanation = with_options(explanation, options, built, planner.sites.short_side)
        self._kept, self._found = kept, built.found

    def _build_anew(self, planner: Planner, options: Options) -> BuildResult:
        if self._owed and (difference := self._owed.difference):
            if difference.is_random:
                planner.become_wary()
            if difference.sample < len(planner.sites.dataset):
                probe_these(planner, [difference.sample], options.skip)
        if options.root is None:
            if self._change_tracker is not None:
                self._owed = self._owed or _REWIRED
                self._drop_cache()
            return build_in_memory(planner, options)
        built = _on_disk(planner, options, options.root)
        marked = set()
        while isinstance(store := built.store, DiskStore) and store.manifest.id in self._rejected:
            if store.manifest.id in marked:
                cause = f"it has changed, and the cache {store.folder} cannot be replaced"
                raise Unsplittable(cause, "Pass a path that you can write to.")
            marked.add(store.manifest.id)
            LocalRoot.mark_stale(store.folder, "the dataset has changed in a way that no fingerprint shows")
            built = _on_disk(planner, options, options.root)
        return built

    def _build_only(self, dataset: Any, transform: Any, earlier: MethodCachedDataset | None) -> None:
        assert self._only is not None
        if earlier is not None:
            loaded, self._found = MethodCachedDataset(dataset, earlier.method, earlier.results), True
        else:
            calls = calls_of(dataset, self._only)
            # A call that fails is left to run as written, if the dataset may know what to do then.
            skip = catches(running([type(dataset)], ["__getitem__"], without=self._only))
            try:
                self._build(calls, replace(self._options, skip=skip), False, None)
            except Unsplittable as reason:
                fix = f"Move that out of `{self._only}`, or name a method that only loads."
                raise Unsplittable(f"in `{self._only}`, {reason}", fix) from None
            results, self._kept = replace(self._explanation, skipped=()), None
            self._explanation = explain_only(self._only, results, len(dataset))
            loaded = MethodCachedDataset(dataset, calls, self._pipeline)
            loaded.prove()
        self._loaded = loaded
        source = loaded if transform is None else TransformedDataset(loaded, transform)
        self._pipeline = Pipeline(source, Plan(), None)

    def _for_epoch(self, release: Callable[[], None] | None = None) -> Pipeline:
        """Return the pipeline for an epoch that starts now. Our loader asks at its first `next()`.

        `release` is called before a rebuild, for the caller to drop what it has of the old pipeline.
        """
        if self._change_tracker is not None:
            self._change_tracker.spot_check.serve(self._pipeline.length)
        self._update(True, self._pipeline.length, release)
        self._schedule.is_in_our_loader = True
        return self._pipeline

    def _for_reading(self, indices: Sequence[Any] | None) -> Pipeline:
        """Return the pipeline for samples that anyone else asks for or, with None, for the length."""
        if _thread.is_busy:  # Whoever is watching which files are read has to see those that are cached here.
            return self._pipeline.unrecorded
        is_due = self._original is not None and self._follow_original()
        count = 0 if indices is None else len(indices)
        if (tracker := self._change_tracker) is not None:
            tracker.spot_check.serve(count)
            is_due = self._schedule.is_due(indices, self._pipeline.length) or is_due or tracker.glance()
        if is_due or (self._owed is not None and indices is not None):
            del tracker  # It holds the old cache.
            try:
                self._update(False, count)
            except CacheError as error:
                if indices is None:
                    raise
                # As with the plain dataset, only a read of the sample that fails is an error.
                say(f"the cache cannot be rebuilt, so samples come from the dataset itself: {error}")
                self._stop_caching(str(error).partition("\n")[0])
        return self._pipeline

    def _update(self, settings: bool, count: int = 0, release: Callable[[], None] | None = None) -> None:
        """Check the dataset in full before `count` samples are read, and act on a change.

        With `settings`, those of the live steps count too.
        """
        self._follow_original()
        with self._schedule.checking():
            if (change := self._owed or self._change(settings)) is not None:
                if release is not None:
                    release()
                self._act_on(change, count)
        if change is not None:
            self._schedule.forget_cost()
            if self._change_tracker is not None:
                self._change_tracker.spot_check.serve(count)
        self._follow_length()

    def _change(self, settings: bool) -> Change | None:
        if (tracker := self._change_tracker) is None:
            return None
        if change := tracker.stale_because(strict=settings or self._schedule.is_in_loader):
            return change
        if self._loaded and (name := self._loaded.drift(tracker.reads)):
            return Change(name)
        if tracker.is_rewired(settings):
            return _REWIRED
        with _busy():
            return tracker.look_further(self._pipeline.length)

    def _act_on(self, change: Change, count: int) -> None:
        if (worker := get_worker_info()) is not None:
            if worker.id == 0:
                say(f"{change.name} has changed, so the workers read from the dataset itself")
            self._drop_cache()
            self._owed = None
            return
        if self._change_tracker is not None and (reason := self._reason_to_give_up(change, count)):
            self._give_up(reason)
            return
        self._owed = change
        if change is _REWIRED and self._change_tracker is not None:
            self._used |= {self._change_tracker.build_id}
            self._wrap(self._wrapped, self._added, rewired=self._only is None)
            return
        say(f"{change.name} has changed, so the cache is brought up to date")
        # While the old cache lives, another rank's copy of it is not taken for the new one.
        held = [self._pipeline] if change.is_unhashed and machine.may_have_neighbours() else []
        current = {self._change_tracker.build_id if self._change_tracker else None}
        self._used |= current
        if change.is_unhashed:
            self._rejected |= self._used
        self._drop_cache()
        # If the fingerprint leads back to the same cache, it is blind to this change.
        lasting, self._rejected = self._rejected, self._rejected | current
        self._wrap(self._wrapped, self._added)
        self._rejected = lasting
        held.clear()

    def _reason_to_give_up(self, change: Change, count: int) -> str | None:
        """Count the change, and say why another build would be of no use, if it would."""
        assert self._change_tracker is not None
        self._differences += change.difference is not None
        if change.difference and self._differences > 1:
            return f"{change.name} differs from its record again, and nothing shows why"
        epochs = (self._change_tracker.spot_check.served - count) / max(self._pipeline.length, 1)
        # A new transform may well keep the records, and then it costs little.
        enough = 1 if change is _REWIRED and self._found else _WORTHWHILE_EPOCHS
        self._wasted = () if epochs >= enough else (*self._wasted, change.name)
        if Counter(self._wasted)[change.name] > _MOST_WASTED:
            return f"{change.name} keeps changing, and each time the cache has to be built again"
        return None

    def _stop_caching(self, cause: str) -> None:
        self._drop_cache()
        self._wasted, self._owed = (), None
        declined = explain_declined(self._plain_source(), cause)
        self._explanation = replace(declined, _count=self._pipeline.length, skipped=self._explanation.skipped)

    def _give_up(self, cause: str) -> None:
        self._stop_caching(cause)
        size = ", at full size" if self._options.short_side else ""
        warnings.warn(
            f"{type(self._wrapped).__name__} runs uncached from now on{size}: {cause}. Move what changes "
            'into a step marked stochastic(), or cache just the loading method, with only="its_name".',
            CacheWarning,
            stacklevel=6,
        )

    def _plain_source(self) -> Any:
        return self._wrapped if self._added is None else TransformedDataset(self._wrapped, self._added)

    def _drop_cache(self) -> None:
        """Read from the dataset itself, and free the cache unless an iterator still has it."""
        if self._change_tracker is None:
            return
        self._read_from_source()
        self._change_tracker, self._loaded = None, None
        release_idle()
        is_large = self._explanation.backend == "memory" and self._explanation.nbytes > _LARGE
        if is_large and get_worker_info() is None:
            gc.collect()

    def _read_from_source(self) -> None:
        source = self._plain_source()
        source = source if self._kept is None else Subset(source, self._kept.tolist())
        self._pipeline = Pipeline(source, Plan(), None)

    def _follow_length(self) -> None:
        if self._pipeline.store is None and len(self._pipeline.source) != self._pipeline.length:
            self._pipeline = Pipeline(self._pipeline.source, Plan(), None, self._pipeline.recorder)
            self._source_length = self._pipeline.length

    def _follow_original(self) -> bool:
        """Copy over what was set on the user's dataset since we began to work on a copy. Say if any was."""
        if self._original is None:
            return False
        original, known = self._original
        if news := {k: v for k, v in vars(original).items() if k not in known or known[k] is not v}:
            vars(self._wrapped).update(news)
            self._original = original, {**known, **news}
        return bool(news)


def update_caches_in(root: Any, but: Any = None) -> None:
    """Bring the caches that `root` leads to up to date, for readers that cannot do so, such as workers."""
    if _thread.is_busy or len(schedules) <= (but is not None):
        return
    for obj in reachable(root, [but], forward=False, stop_at=(Wrapping,)):
        if issubclass(type(obj), Wrapping):
            with ignoring_errors("updating a cache inside a dataset"):  # Reading from it will say why.
                obj._update(settings=False)


def _on_disk(planner: Planner, options: Options, root: Path | Url) -> BuildResult:
    try:
        return find_or_build(planner, options, root)
    except NothingFits as error:
        built, limit = build_in_memory(planner, replace(options, max_bytes=0)), error.args[0]
        return built._replace(fitted=None if limit == options.max_bytes else limit)


def _about_short_side(planner: Planner, built: BuildResult, side: int) -> str | None:
    if step := sized_already(built.plan):
        return f"short_side={side} has no effect: the cached step {step} sets the size. Leave it out."
    if planner.records and not any(has_image(record, built.plan) for record in planner.records.values()):
        return f"short_side={side} has no effect: no sample has an image of 1, 3 or 4 channels. Leave it out."
    if steps := measured_in_pixels(built.plan, side):
        return (
            f"{' and '.join(steps)} {'is' if len(steps) == 1 else 'are'} measured in pixels, and now "
            f"{'gets' if len(steps) == 1 else 'get'} images that short_side={side} has made smaller. "
            "Check that the sizes still suit, or leave short_side out."
        )
    return None


def _check_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise CacheError(
            f"transform must be callable, not a {type(transform).__name__}. Put steps in a Compose."
        )
