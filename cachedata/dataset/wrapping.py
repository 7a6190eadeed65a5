"""Makes a dataset's pipeline: chooses the route, and ties the plan, the build and the store together."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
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
from ..builder.route import BetterRecorded
from ..errors import CacheError, warn
from ..introspect.code_checks import catches, running
from ..introspect.objects import reachable
from ..records.layout import Store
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
from .memos import forgetting_memoized_samples, our_own_reads
from .method_calls import MethodCachedDataset, calls_of
from .opened import Stored, open_pipeline
from .repeats import RepeatingStore, repeats_in
from .unreadable import declining_if_unreadable

_BATCH_PROBES = 8
#: From this size, an old cache in memory is worth a collection.
_LARGE = 32 << 20
REWIRED = Change("the transform")


class _Thread(threading.local):
    #: Whether it is wrapping or checking a dataset. The caches that it reads meanwhile are left as they are.
    is_busy = False


_thread = _Thread()


def is_busy() -> bool:
    return _thread.is_busy


@contextmanager
def busy() -> Iterator[None]:
    outer, _thread.is_busy = _thread.is_busy, True
    try:
        yield
    finally:
        _thread.is_busy = outer


class Wrapping:
    """The part of CachedDataset that makes its pipeline. No name is public: those are the dataset's."""

    _options: Options
    _schedule: CheckSchedule
    _share: Callable[..., bool]
    _update: Callable[..., None]
    #: The source's indices of the samples, if some were skipped.
    _kept: np.ndarray | None
    #: The time spent on building or finding caches, which a loader's `stats` reports.
    _build_seconds = 0.0
    _only: str | None = None
    #: What the cache was made from. None if there is no cache, or no source.
    _change_tracker: ChangeTracker | None = None
    #: With `only`, the dataset that answers from the cache.
    _loaded: MethodCachedDataset | None = None
    #: A change that has yet to get its new pipeline. Making that may fail, and is then tried again.
    _owed: Change | None = None
    #: Why the dataset is not to be split again, once it has been seen to change too much for that.
    _unsplit: str | None = None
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
            with busy(), our_own_reads(), declining_if_unreadable(dataset):
                if type(dataset) is Stored:
                    self._pipeline = open_pipeline(dataset, transform)
                    self._explanation = explain_opened(self._pipeline.plan, self._pipeline.store)
                    self._kept, self._found = None, True
                elif self._only is not None:
                    self._build_only(dataset, transform, self._loaded if rewired else None)
                elif not self._share(dataset, transform):
                    with forgetting_memoized_samples(source if self._options.root else None):
                        self._split_or_record(source, rewired, replaced)
        except Unsplittable as reason:
            self._kept, self._found, self._change_tracker, self._loaded = None, False, None, None
            if not self._record(source, str(reason)):
                size = ", at full size" if self._options.short_side else ""
                skips = ", and skips no samples" if self._options.skip else ""
                message = f"{type(dataset).__name__} runs uncached{size}{skips}: {reason}. {reason.fix}"
                warn(message)
                self._pipeline = Pipeline(source, Plan(), None)
                self._explanation = explain_declined(source, str(reason))
        self._build_seconds += time.perf_counter() - started
        self._aligned: dict[str, Any] = {}
        self._wrapped, self._added, self._source_length = dataset, transform, len(dataset)
        self._owed = None

    @property
    def _may_record(self) -> bool:
        """Whether the recorded route does all that was asked for, and so may be chosen for its speed."""
        options = self._options
        return not (
            self._only
            or options.short_side
            or options.quality
            or options.executor
            or isinstance(options.root, Url)
        )

    def _split_or_record(self, source: Any, rewired: bool, replaced: Any) -> None:
        """Raises Unsplittable."""
        if self._unsplit and self._pipeline.recorder and self._record(source, self._unsplit):
            return
        try:
            self._build(source, replace(self._options, may_record=self._may_record), rewired, replaced)
            cause = None
        except BetterRecorded as reason:
            cause = str(reason)
        if cause is not None:
            self._drop_cache()
            if (self._leave_split if self._unsplit else self._record)(source, cause):
                return
            self._build(source, self._options, rewired, replaced)
        self._unsplit = None
        if skipped := self._explanation.skipped:
            say(*list_skipped(skipped))

    def _leave_split(self, source: Any, cause: str) -> bool:
        """Take the recorded route for good, if it caches anything."""
        self._unsplit = cause if self._record(source, cause) else None
        if self._unsplit:
            say(f"{cause}, so the dataset's code now runs in each epoch, on cached files")
        return self._unsplit is not None

    def _record(self, source: Any, cause: str) -> bool:
        """Take the recorded route, if the dataset loads anything that it caches."""
        earlier = self._pipeline.recorder if "_pipeline" in vars(self) else None
        with busy(), our_own_reads():
            recorded = build_recorded(source, self._options, earlier)
        if recorded is None:
            return False
        self._kept, self._found = None, False
        name = type(without_added_transform(source)).__name__
        for option in ("short_side", "quality"):
            if value := getattr(self._options, option):
                problem = (
                    f"{option}={value} has no effect: the code of {name} runs in each epoch, since {cause}"
                )
                warn(f"{problem}. Leave it out.")
        if recorded.refusal:
            warn(f"{name} is cached in memory instead.", *str(recorded.refusal).splitlines())
        if recorded.report.is_slower:
            say(f"{name} seems slower with its loads cached. Compare the two with `cachedata bench`")
        if skipped := recorded.loads.skipped:
            say(*list_skipped(tuple(skipped)))
            self._kept = np.delete(np.arange(len(source)), [entry.index for entry in skipped])
            source = Subset(source, self._kept.tolist())
        self._pipeline = Pipeline(source, Plan(), None, recorded.recorder)
        self._found = recorded.loads.found
        self._explanation = explain_recorded(recorded, len(source), cause, self._options)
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
            warn(message)
        if built.skipped:
            kept = np.delete(np.arange(len(source)), [entry.index for entry in built.skipped])
            source = Subset(source, kept)  # type: ignore[arg-type]
        self._pipeline = Pipeline(source, built.plan, store)
        explanation = explain_cache(built.plan, len(source), store, built.skipped)
        self._explanation = with_options(explanation, options, built, planner.sites.short_side)
        self._kept, self._found = kept, built.found

    def _build_anew(self, planner: Planner, options: Options) -> BuildResult:
        if self._unsplit and options.may_record:
            raise BetterRecorded(self._unsplit, "")
        if self._owed and (difference := self._owed.difference):
            if difference.is_random:
                planner.become_wary()
            if difference.sample < len(planner.sites.dataset):
                probe_these(planner, [difference.sample], options.skip)
        if options.root is None:
            if self._change_tracker is not None:
                self._owed = self._owed or REWIRED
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
